"""A DFlash drafter in llama.cpp's dialect of GGUF, and in BeeLlama's."""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from . import documents, files
from .drafters import LAYER, draft_with
from .verdicts import may_refuse

KEYS = {
    "block_count": 1,
    "context_length": 256,
    "embedding_length": 32,
    "feed_forward_length": 96,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True],
    "rope.freq_base": 10000.0,
}
MORE_KEYS = """attention.causal attention.rope_pattern attention.scale logit_scale vocab_size
    hidden_activation target_block_count nextn_predict_layers rope.scaling.type rope.scaling.factor
    rope.dimension_count"""
WORDS = """tokenizer.ggml.tokens tokenizer.ggml.token_type tokenizer.ggml.pre output.weight
    token_embd.weight rope_freqs.weight d2t yarn F16 Q8_0 I32 F64"""


def _drafter(architecture: str, fusion: str, fusion_norm: str, mlp_norm: str) -> dict[str, Any]:
    shapes = {f"blk.0.{name}".replace("ffn_norm", mlp_norm): s for (name, _), s in LAYER.items()}
    shapes |= {fusion: [32, 64], fusion_norm: [32], "output_norm": [32]}
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in KEYS.items()},
        "tensors": {f"{name}.weight": ["F32", *shape] for name, shape in shapes.items()},
    }


def seeds() -> Iterator[bytes]:
    upstream = _drafter("dflash", "fc", "enc.output_norm", "ffn_norm")
    upstream |= {"dflash.target_layers": [1, 3], "tokenizer.ggml.mask_token_id": 9}
    yield documents.encode(upstream | {"dflash.block_size": 4})
    upstream["tensors"]["d2t"] = ["I64", 40]
    yield documents.encode(upstream)
    own = {"block_size": 4, "target_layer_ids": [0, 2], "mask_token_id": 9}
    beellama = _drafter("dflash-draft", "dflash_fc", "dflash_hidden_norm", "post_attention_norm")
    yield documents.encode(beellama | {f"dflash-draft.dflash.{k}": v for k, v in own.items()})


def mutate(data: bytes, random: Random, raw: documents.RawMutator) -> bytes:
    name = "dflash-draft" if b"dflash-draft" in data else "dflash"
    words = [f"{name}.{key}" for key in MORE_KEYS.split()] + WORDS.split()
    return documents.mutator(words)(data, random, raw)


@may_refuse
def check(data: bytes) -> None:
    draft_with(files.write_gguf(Path("drafter.gguf"), documents.decode(data)))
