"""Translate a checkpoint's config.json and tensor names into GGUF's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from ..contracts.errors import ModelError
from ..contracts.weights import Weight
from ..logs import get_logger
from .model_files import damaged, read_json

log = get_logger("loading")

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


class Tensor(NamedTuple):
    name: str  # In the GGUF.
    source: Weight
    row_order: np.ndarray | None = None  # Of the first axis, where it changes.


class Config:
    """A config.json that describes a model which Bee can convert."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "config.json"
        whole = read_json(self._path)
        self._multimodal = isinstance(whole.get("text_config"), dict)
        if self._multimodal:  # Only the language model inside it is converted.
            whole = {"tie_word_embeddings": whole.get("tie_word_embeddings")} | whole["text_config"]
        values = {key: value for key, value in whole.items() if value is not None}
        rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise damaged(self._path, "has RoPE settings that are not a JSON object")
        self._values = values | {key: value for key, value in rope.items() if value is not None}
        self._rope_type = rope.get("rope_type") or rope.get("type") or "default"
        self._check_supported()

        self.architecture = _ARCHITECTURES[values["model_type"]]
        self.vocabulary_size = self._count("vocab_size")
        self.tied = bool(values.get("tie_word_embeddings"))
        self._layers = self._count("num_hidden_layers")
        self._width = self._count("hidden_size")
        self._hidden = self._count("intermediate_size")
        self._heads = self._count("num_attention_heads")
        self._kv_heads = self._count("num_key_value_heads", self._heads)
        self._head_dim = self._count("head_dim", self._width // self._heads)
        self._context = self._count("max_position_embeddings")
        self._theta = self._number("rope_theta", 10000.0)
        if self._head_dim % 2 or self._heads % self._kv_heads:
            raise damaged(self._path, "describes attention heads that do not divide evenly")

    def _check_supported(self) -> None:
        get = self._values.get
        sliding = get("use_sliding_window", get("model_type") == "mistral")
        if str(get("model_type")) not in _ARCHITECTURES:
            fault = f"a {get('model_type')!r:.40} model (only {', '.join(_ARCHITECTURES)})"
        elif "quantization_config" in self._values:
            fault = "a checkpoint that is already quantised"
        elif self._rope_type not in ("default", "linear", "yarn", "llama3"):
            fault = f"{self._rope_type!r:.40} RoPE scaling"
        elif get("hidden_act", "silu") != "silu" or get("partial_rotary_factor", 1) != 1:
            fault = "a model with another activation than SiLU, or with partial RoPE"
        elif sliding and get("sliding_window"):
            fault = "a model with sliding-window attention"
        else:
            return
        raise ModelError(f"{self._path}: Bee cannot convert {fault}. Use a GGUF of the model.")

    def _number(self, key: str, default: float | None = None) -> float:
        value = self._values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise damaged(self._path, f"has {value!r:.40} where {key} needs a positive number")
        return float(value)

    def _count(self, key: str, default: int | None = None) -> int:
        value = self._number(key, default)
        if not value.is_integer() or value >= 2**31:
            raise damaged(self._path, f"has {value} where {key} needs a count")
        return int(value)

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self._layers)
        writer.add_context_length(self._context)
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self._hidden)
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_dim)
        writer.add_value_length(self._head_dim)
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_layer_norm_rms_eps(self._number("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._head_dim)
        writer.add_rope_freq_base(self._theta)
        if self._rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope_type))
            writer.add_rope_scaling_factor(self._number("factor"))
        if self._rope_type == "yarn":
            self._write_yarn_keys(writer)

    def _write_yarn_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_scaling_orig_ctx_len(self._original_context())
        writer.add_rope_scaling_yarn_beta_fast(self._number("beta_fast", 32))
        writer.add_rope_scaling_yarn_beta_slow(self._number("beta_slow", 1))
        usual = 1 + 0.1 * math.log(max(self._number("factor"), 1))
        ratio = self._number("attention_factor", usual) / usual
        if not math.isclose(ratio, 1, rel_tol=1e-3):
            log.warning(
                "Engines ignore a GGUF's own YaRN attention factor. "
                f"Run this model with --yarn-attn-factor {ratio:.4f}."
            )

    def _original_context(self) -> int:
        return self._count("original_max_position_embeddings", self._context)

    def tensors(self, weights: Mapping[str, Weight]) -> list[Tensor]:
        """Every tensor of the GGUF, checked against the sizes that the config states."""
        folder = self._path.parent
        weights = _language_model(weights) if self._multimodal else weights
        left = {name: w for name, w in weights.items() if not name.endswith(".inv_freq")}
        if self.tied:
            left.pop("lm_head.weight", None)
        tensors = []
        for name, source, shape in self._modules():
            if f"{source}.weight" not in left:
                raise damaged(folder, f"lacks the tensor {source}.weight")
            for suffix, expected in (("weight", shape), ("bias", shape[:1])):
                if (weight := left.pop(f"{source}.{suffix}", None)) is None:
                    continue
                if weight.shape != expected or weight.type not in ("F32", "F16", "BF16"):
                    found = f"{weight.type} {weight.shape}"
                    raise damaged(folder, f"has {weight.name} as {found}, not floats {expected}")
                tensors.append(Tensor(f"{name}.{suffix}", weight, self._row_order(name, shape[0])))
        if left:
            raise ModelError(
                f"{folder} has the tensor {min(left)!r}, which is no part of a "
                f"{self.architecture} model as its config.json describes it. Use a GGUF of it."
            )
        if self._rope_type == "llama3":
            divisors = Weight.from_array("rope_freqs.weight", self._llama3_divisors())
            tensors.insert(0, Tensor(divisors.name, divisors))
        return tensors

    def _modules(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """The GGUF name, checkpoint name and weight shape of each module."""
        width, hidden, head = self._width, self._hidden, self._head_dim
        layer: list[tuple[str, str, tuple[int, ...]]] = [
            ("attn_norm", "input_layernorm", (width,)),
            ("attn_q", "self_attn.q_proj", (self._heads * head, width)),
            ("attn_k", "self_attn.k_proj", (self._kv_heads * head, width)),
            ("attn_v", "self_attn.v_proj", (self._kv_heads * head, width)),
            ("attn_output", "self_attn.o_proj", (width, self._heads * head)),
            ("ffn_norm", "post_attention_layernorm", (width,)),
            ("ffn_gate", "mlp.gate_proj", (hidden, width)),
            ("ffn_up", "mlp.up_proj", (hidden, width)),
            ("ffn_down", "mlp.down_proj", (width, hidden)),
        ]
        if self.architecture == "qwen3":
            layer += [(f"attn_{x}_norm", f"self_attn.{x}_norm", (head,)) for x in "qk"]
        yield "token_embd", "model.embed_tokens", (self.vocabulary_size, width)
        for index in range(self._layers):
            for name, source, shape in layer:
                yield f"blk.{index}.{name}", f"model.layers.{index}.{source}", shape
        yield "output_norm", "model.norm", (width,)
        if not self.tied:
            yield "output", "lm_head", (self.vocabulary_size, width)

    def _row_order(self, name: str, rows: int) -> np.ndarray | None:
        """Checkpoints rotate channel i with i + half a head; `llama` GGUFs rotate neighbours."""
        if self.architecture != "llama" or not name.endswith((".attn_q", ".attn_k")):
            return None
        return np.arange(rows).reshape(-1, 2, self._head_dim // 2).swapaxes(1, 2).ravel()

    def _llama3_divisors(self) -> np.ndarray:
        """Llama 3 slows the slow channels by `factor`, and blends towards the fast ones."""
        low, high = self._number("low_freq_factor", 1), self._number("high_freq_factor", 4)
        frequencies = self._theta ** -(np.arange(0, self._head_dim, 2) / self._head_dim)
        turns = self._original_context() * frequencies / math.tau
        kept = np.interp(turns, (low, high), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / self._number("factor", 8)))


def _language_model(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The language model of a multimodal checkpoint, named as if it stood alone."""
    table, head = "embed_tokens.weight", "lm_head.weight"
    prefix = next((name.removesuffix(table) for name in weights if name.endswith(table)), "model.")
    renamed = {}
    for name, weight in weights.items():
        if name.endswith(head):
            renamed[head] = weight
        elif name.startswith(prefix):
            renamed["model." + name.removeprefix(prefix)] = weight
    return renamed
