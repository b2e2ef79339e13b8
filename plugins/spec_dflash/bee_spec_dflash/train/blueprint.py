"""A new drafter's shape and first weights, and its GGUF file in llama.cpp's dialect."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.arrays import Floats
from bee_core.contracts.model import Model
from bee_core.contracts.weights import ArrayStorage, ModelFile, Weight
from bee_core.files import replacing

from ..dialects import ARCHITECTURE, MASK_KEY, default_taps

MOST_TAPS = 5
SMALL_VOCABULARY = 16384
FIRST_LOGITS = 2.5  # Their deviation before training.
FUSION = "fc.weight"


def choose_taps(target: Model) -> list[int]:
    layers = len(target.layer_outputs)
    return default_taps(MOST_TAPS, layers) if layers >= MOST_TAPS + 3 else list(range(layers))


def choose_vocabulary(target: Model, answers: np.ndarray) -> np.ndarray | None:
    """The commonest quarter of a large vocabulary: the head is most of a draft's cost."""
    size = target.vocabulary_size
    if size <= SMALL_VOCABULARY:
        return None
    commonest = np.argsort(-np.bincount(answers, minlength=size), kind="stable")
    return np.sort(commonest[: size // 64 * 16]).astype(np.int64)


def blank(
    target: Model, layers: int, block: int, token_ids: np.ndarray | None, seed: int
) -> ModelFile:
    """Layers like the target's own, with random weights."""
    attention = next(op for op in target.graph.ops if isinstance(op, ops.Attention))
    mlp = next(op.mlp for op in target.graph.ops if isinstance(op, ops.FeedForward))
    width, hidden, head = target.width, mlp.up.weight.rows, attention.head_dim
    layers = layers or min(5, max(2, len(target.layer_outputs) // 7))
    taps, rng = choose_taps(target), np.random.default_rng(seed)

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Floats:
        return rng.standard_normal((rows, columns), np.float32) * np.float32(gain / columns**0.5)

    # What a layer adds starts small beside the embedding, so that the anchor is not drowned.
    quiet = _deviation(target.embedding) / (2 * layers) ** 0.5
    arrays: dict[str, np.ndarray] = {
        "fc": matrix(width, len(taps) * width),
        "enc.output_norm": np.ones(width),
        "output_norm": np.full(width, FIRST_LOGITS / (_deviation(target.head) * width**0.5)),
    }
    for number in range(layers):
        layer: dict[str, np.ndarray] = {
            "attn_norm": np.ones(width),
            "attn_q": matrix(attention.q.width, width),
            "attn_k": matrix(attention.k.width, width),
            "attn_v": matrix(attention.v.width, width),
            "attn_q_norm": np.ones(head),
            "attn_k_norm": np.ones(head),
            "attn_output": matrix(width, attention.q.width, quiet),
            "ffn_norm": np.ones(width),
            "ffn_gate": matrix(hidden, width),
            "ffn_up": matrix(hidden, width),
            "ffn_down": matrix(width, hidden, quiet),
        }
        arrays |= {f"blk.{number}.{name}": array for name, array in layer.items()}
    weights = [Weight.from_array(f"{name}.weight", array) for name, array in arrays.items()]
    if token_ids is not None:
        storage = ArrayStorage(token_ids.view(np.uint8))
        weights.append(Weight("d2t", "I64", token_ids.shape, token_ids.nbytes, storage))
    keys = {
        "block_count": layers,
        "block_size": block,
        "context_length": target.file.count("context_length"),
        "embedding_length": width,
        "feed_forward_length": hidden,
        "target_layers": np.array(taps) + 1,
        "target_block_count": len(target.layer_outputs),
        "vocab_size": target.vocabulary_size,
        # Then a short draft is the start of a long one, and costs only its own rows.
        "attention.causal": True,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 2.0**-20,
        "rope.freq_base": 10000.0,
    }
    metadata = {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()} | _naming(target)
    return ModelFile(Path("the new drafter"), metadata, {each.name: each for each in weights})


def _deviation(table: Weight) -> float:
    return float(table.slice_rows(0, min(table.rows, 1024)).floats().std())


def _naming(target: Model) -> dict[str, Any]:
    """What ties a drafter to its target. Any token can be the mask; a rare one is best."""
    source = target.file.metadata
    names = {key: source.get(key) for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    controls = np.flatnonzero(
        np.asarray(names["tokenizer.ggml.token_type"]) == gguf.TokenType.CONTROL
    )
    return {key: value for key, value in names.items() if value is not None} | {
        "general.architecture": ARCHITECTURE,
        "general.name": f"DFlash drafter for {source.get('general.name', target.file.path.stem)}",
        MASK_KEY: int(controls[-1]) if len(controls) else target.vocabulary_size - 1,
    }


def write(path: Path, file: ModelFile, trained: Mapping[str, Floats], weight_type: str) -> None:
    """Write `file` with its `trained` values."""
    writer = gguf.GGUFWriter(None, ARCHITECTURE)
    for key, value in file.metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_array(key, value.tolist())
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif not isinstance(value, str | float | bool):
            writer.add_array(key, list(value))
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in trained.items():
        kind = gguf.GGMLQuantizationType[_stored_type(name, values, weight_type.upper())]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    if table := file.optional("d2t"):
        writer.add_tensor("d2t", table.bytes().view(np.int64)[0])
    with replacing(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _stored_type(name: str, values: Floats, requested: str) -> str:
    if values.ndim == 1:
        return "F32"
    # The taps' channels differ a thousandfold in size, which a block's one scale cannot span.
    return "F16" if name == FUSION or values.shape[1] % 32 else requested
