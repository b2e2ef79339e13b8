"""One tiny DFlash drafter under each dialect's names, and a target to run it with."""

from __future__ import annotations

import functools
from pathlib import Path

import bee_spec_dflash.strategy  # noqa: F401 - Loaded late, and so not instrumented.

from bee_core.testing.tiny_models import write_tiny_model

from .files import TINY
from .verdicts import chat

# Each tensor's name in a GGUF file and in a checkpoint, and its shape.
LAYER = {
    ("attn_norm", "input_layernorm"): [32],
    ("attn_q", "self_attn.q_proj"): [64, 32],
    ("attn_k", "self_attn.k_proj"): [32, 32],
    ("attn_v", "self_attn.v_proj"): [32, 32],
    ("attn_q_norm", "self_attn.q_norm"): [32],
    ("attn_k_norm", "self_attn.k_norm"): [32],
    ("attn_output", "self_attn.o_proj"): [32, 64],
    ("ffn_norm", "post_attention_layernorm"): [32],
    ("ffn_gate", "mlp.gate_proj"): [96, 32],
    ("ffn_up", "mlp.up_proj"): [96, 32],
    ("ffn_down", "mlp.down_proj"): [32, 96],
}
CONFIG = {
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "vocab_size": 272,
}
CONFIG_WORDS = """rope_scaling rope_parameters rope_type type yarn linear llama3 factor beta_fast
    beta_slow original_max_position_embeddings hidden_act partial_rotary_factor sliding_window
    use_sliding_window F16 F32 I64 F64""".split()  # noqa: SIM905


@functools.cache
def target() -> Path:
    return write_tiny_model("target.gguf", "qwen3", layers=4, **TINY)


def draft_with(path: Path) -> None:
    chat(model=target(), spec_draft_model=path, spec_dm_adaptive=False)
