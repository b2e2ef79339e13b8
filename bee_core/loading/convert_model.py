"""Translate a decoder's config.json and tensor names into GGUF's. Public: families extend it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import gguf
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.conversion import Checkpoint, Tensor
from ..contracts.errors import ModelError
from ..contracts.weights import Weight
from ..logs import get_logger
from .model_files import damaged

__all__ = ["DecoderConversion"]

log = get_logger("loading")

# The names in generation_config.json, and under general.sampling.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class DecoderConversion:
    """Llama's layers. A family names its architecture, and overrides what differs."""

    architecture = "llama"
    adjacent_rope: ClassVar[bool] = True  # Its GGUFs rotate neighbouring channels.
    head_norms: ClassVar[bool] = False
    partial_rope: ClassVar[bool] = False  # Whether it may leave some channels unrotated.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._path = checkpoint.folder / "config.json"
        self._left: dict[str, Weight] = {}  # The checkpoint's tensors that nothing has taken.
        whole = checkpoint.config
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

        self.vocabulary_size = self.count("vocab_size")
        self.tied = bool(values.get("tie_word_embeddings"))
        self.layers = self.count("num_hidden_layers")
        self.width = self.count("hidden_size")
        self.heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", self.heads)
        self.head_dim = self.count("head_dim", self.width // self.heads)
        self._context = self.count("max_position_embeddings")
        self._theta = self.number("rope_theta", 10000.0)
        if self.head_dim % 2 or self.heads % self.kv_heads:
            raise damaged(self._path, "describes attention heads that do not divide evenly")

    def _check_supported(self) -> None:
        get = self.get
        if "quantization_config" in self._values:
            raise self.unsupported("a checkpoint that is already quantised")
        if self._rope_type not in ("default", "linear", "yarn", "llama3"):
            raise self.unsupported(f"{self._rope_type!r:.40} RoPE scaling")
        if get("hidden_act", "silu") != "silu":
            raise self.unsupported("a model with another activation than SiLU")
        if get("partial_rotary_factor", 1) != 1 and not self.partial_rope:
            raise self.unsupported("a model with partial RoPE")
        if get("use_sliding_window", get("model_type") == "mistral") and get("sliding_window"):
            raise self.unsupported("a model with sliding-window attention")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self._path}: Bee cannot convert {what}. Use a GGUF of the model.")

    def get(self, key: str, default: Any = None) -> Any:
        """A setting of the language model, or of its RoPE."""
        return self._values.get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise damaged(self._path, f"has {value!r:.40} where {key} needs a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer() or value >= 2**31:
            raise damaged(self._path, f"has {value} where {key} needs a count")
        return int(value)

    @property
    def blocks(self) -> int:
        """The layers, and any blocks after them that predict further tokens."""
        return self.layers

    @property
    def rope_channels(self) -> int:
        return self.head_dim

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.blocks)
        writer.add_context_length(self._context)
        writer.add_embedding_length(self.width)
        if self.get("intermediate_size"):
            writer.add_feed_forward_length(self.count("intermediate_size"))
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_layer_norm_rms_eps(self.number("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self.rope_channels)
        writer.add_rope_freq_base(self._theta)
        if self._rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope_type))
            writer.add_rope_scaling_factor(self.number("factor"))
        if self._rope_type == "yarn":
            self._write_yarn_keys(writer)
        self.checkpoint.write_vocabulary(writer, self.vocabulary_size)
        self._write_sampling_keys(writer)

    def _write_sampling_keys(self, writer: gguf.GGUFWriter) -> None:
        name = "generation_config.json"
        settings = self.checkpoint.json(name) if (self.checkpoint.folder / name).exists() else {}
        for source, key in _SAMPLING.items():
            value = settings.get(source)
            if isinstance(value, int | float) and 0 <= value < 2**31:
                if key == "top_k":
                    writer.add_int32(f"general.sampling.{key}", int(value))
                else:
                    writer.add_float32(f"general.sampling.{key}", float(value))

    def _write_yarn_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_scaling_orig_ctx_len(self._original_context())
        writer.add_rope_scaling_yarn_beta_fast(self.number("beta_fast", 32))
        writer.add_rope_scaling_yarn_beta_slow(self.number("beta_slow", 1))
        usual = 1 + 0.1 * math.log(max(self.number("factor"), 1))
        ratio = self.number("attention_factor", usual) / usual
        if not math.isclose(ratio, 1, rel_tol=1e-3):
            log.warning(
                "Engines ignore a GGUF's own YaRN attention factor. "
                f"Run this model with --yarn-attn-factor {ratio:.4f}."
            )

    def _original_context(self) -> int:
        return self.count("original_max_position_embeddings", self._context)

    def tensors(self, weights: Mapping[str, Weight]) -> list[Tensor]:
        """Every tensor of the GGUF, checked against the sizes that the config states."""
        if self._multimodal or "embed_tokens.weight" in weights:  # An embedder has no prefix.
            weights = _language_model(weights)
        if (self.checkpoint.folder / "modules.json").exists() and "lm_head.weight" not in weights:
            self.tied = True  # Nor does it need a head.
        self._left = {name: w for name, w in weights.items() if not name.endswith(".inv_freq")}
        if self.tied:
            self._left.pop("lm_head.weight", None)
        tensors = list(self.model())
        if self._left:
            raise ModelError(
                f"{self.checkpoint.folder} has the tensor {min(self._left)!r}, which is no part "
                f"of a {self.architecture} model as its config.json describes it. Use a GGUF of it."
            )
        if self._rope_type == "llama3":
            divisors = Weight.from_array("rope_freqs.weight", self._llama3_divisors())
            tensors.insert(0, Tensor(divisors.name, divisors.shape, (divisors,)))
        return tensors

    def model(self) -> Iterator[Tensor]:
        table = (self.vocabulary_size, self.width)
        yield from self.module("token_embd", "model.embed_tokens", *table)
        for block in range(self.layers):
            yield from self.layer(block, f"model.layers.{block}")
        yield from self.norm("output_norm", "model.norm", self.width)
        if not self.tied:
            yield from self.module("output", "lm_head", *table)

    def layer(self, block: int, source: str) -> Iterator[Tensor]:
        name = f"blk.{block}"
        yield from self.norm(f"{name}.attn_norm", f"{source}.input_layernorm", self.width)
        yield from self.attention(name, f"{source}.self_attn")
        yield from self.norm(f"{name}.ffn_norm", f"{source}.post_attention_layernorm", self.width)
        yield from self.mlp(name, f"{source}.mlp", self.count("intermediate_size"))

    def attention(self, name: str, source: str, *, gated: bool = False) -> Iterator[Tensor]:
        inner, cached = self.heads * self.head_dim, self.kv_heads * self.head_dim
        for x, rows in (("q", 2 * inner if gated else inner), ("k", cached), ("v", cached)):
            self._require(f"{source}.{x}_proj.weight", rows, self.width)  # Before it is counted.
            order = None
            if self.adjacent_rope and x != "v":  # Checkpoints pair channel i with i + half a head.
                order = np.arange(rows).reshape(-1, 2, self.head_dim // 2).swapaxes(1, 2).ravel()
            yield from self.module(
                f"{name}.attn_{x}", f"{source}.{x}_proj", rows, self.width, order=order
            )
        yield from self.module(f"{name}.attn_output", f"{source}.o_proj", self.width, inner)
        for x in "qk" if self.head_norms else ():
            yield from self.norm(f"{name}.attn_{x}_norm", f"{source}.{x}_norm", self.head_dim)

    def mlp(self, name: str, source: str, hidden: int, suffix: str = "") -> Iterator[Tensor]:
        for part in ("gate", "up", "down"):
            shape = (self.width, hidden) if part == "down" else (hidden, self.width)
            yield from self.module(f"{name}.ffn_{part}{suffix}", f"{source}.{part}_proj", *shape)

    def norm(self, name: str, source: str, width: int) -> Iterator[Tensor]:
        return self.module(name, source, width)

    def module(
        self, name: str, source: str, *shape: int, order: np.ndarray | None = None
    ) -> Iterator[Tensor]:
        """A weight, and its bias if it has one, with their outputs in this order."""
        yield Tensor(f"{name}.weight", shape, (self.take(f"{source}.weight", *shape),), rows=order)
        if self.has(f"{source}.bias"):
            bias = self.take(f"{source}.bias", shape[0])
            change = None if order is None else reorder_columns(order)
            yield Tensor(f"{name}.bias", bias.shape, (bias,), change=change)

    def has(self, source: str) -> bool:
        return source in self._left

    def take(self, source: str, *shape: int) -> Weight:
        """A tensor of the checkpoint. One that nothing takes is refused."""
        self._require(source, *shape)
        return self._left.pop(source)

    def _require(self, source: str, *shape: int) -> None:
        weight = self._left.get(source)
        if weight is None:
            raise self.checkpoint.damaged(f"lacks the tensor {source}")
        if weight.shape != shape:
            raise self.checkpoint.damaged(f"has {weight.name} as {weight.shape}, not {shape}")

    def _llama3_divisors(self) -> np.ndarray:
        """Llama 3 slows the slow channels by `factor`, and blends towards the fast ones."""
        low, high = self.number("low_freq_factor", 1), self.number("high_freq_factor", 4)
        frequencies = self._theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        turns = self._original_context() * frequencies / math.tau
        kept = np.interp(turns, (low, high), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / self.number("factor", 8)))


def reorder_columns(order: np.ndarray) -> Callable[[Floats], Floats]:
    return lambda values: values[:, order]


def _language_model(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The language model of a multimodal checkpoint, named as if it stood alone."""
    table, head = "embed_tokens.weight", "lm_head.weight"
    prefix = next((name.removesuffix(table) for name in weights if name.endswith(table)), "model.")
    renamed = {}
    for name, weight in weights.items():
        if name.endswith(head):
            renamed[head] = weight
        elif name.startswith(("mtp.", "model.mtp.")):
            renamed[name.removeprefix("model.")] = weight
        elif name.startswith(prefix):
            renamed["model." + name.removeprefix(prefix)] = weight
    return renamed
