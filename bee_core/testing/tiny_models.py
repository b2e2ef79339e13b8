"""Seeded random models of every architecture, small enough to write in each test.

Their logits have a deviation of about 2.5 and their attention is sharp, so that a wrong
position, mask or page shows. Their vocabulary is the 256 bytes, a few merges and Qwen's markers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import gguf
import numpy as np

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile, Weight
from ..models import bee_architectures
from .random_weights import block_size, random_weight

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MERGES = ("Ġ Ġ", "Ġ t", "h e", "Ġt he", "i n", "e r", "o n", "Ġ a", "Ċ Ċ")
_CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_FIRST_MARKER = 256 + len(_MERGES)
_NAMED_TOKENS = _FIRST_MARKER + len(_CONTROLS) + len(_TAGS)


@attrs.frozen(kw_only=True)
class TinyOptions:
    """The keywords of `write_tiny_model`. Widths are rounded up to the weight type's blocks."""

    like: str = ""  # For an architecture that is not built in: the one whose tensors it has.
    weight_type: str = "F16"  # Of the matrices.
    seed: int = 0
    layers: int | None = None  # 2, or 4 for a hybrid, in which every second one attends.
    width: int = 128
    hidden: int = 192  # Of an MLP; each expert has a third of it.
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    context: int = 4096
    vocabulary: int = _NAMED_TOKENS  # More adds filler words.
    tied: bool = False
    # Otherwise the markers' logits are 0, which no sampler reaches, so replies run to their limit.
    can_end: bool = False
    experts: int = 8
    top_k: int = 2
    delta_key_heads: int = 2
    delta_value_heads: int = 4
    delta_dim: int = 128
    stacked: bool = False  # The hybrids' newer tensor layout.
    chat_template: str = CHATML
    # Changes to the finished file, under full names. None removes an entry.
    metadata: Mapping[str, Any] = attrs.field(factory=dict)
    tensors: Mapping[str, np.ndarray | None] = attrs.field(factory=dict)


def write_tiny_model(path: Path | str, architecture: str = "llama", **options: Any) -> Path:
    """Write a GGUF file. `TinyOptions` lists the options."""
    file = tiny_file(architecture, **options)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in file.metadata.items():
        if key != "general.architecture":
            value = value.tolist() if isinstance(value, np.ndarray) else value
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, weight in file.weights.items():
        rows = weight.bytes().reshape(*weight.shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[weight.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def tiny_model(architecture: str = "llama", **options: Any) -> Model:
    """The same model, described in memory."""
    return describe(tiny_file(architecture, **options))


def describe(file: ModelFile, **settings: Any) -> Model:
    """Describe a file of a built-in architecture."""
    architectures = {architecture.name: architecture for architecture in bee_architectures()}
    return architectures[file.architecture].describe(file, Settings(settings))


def tiny_file(architecture: str = "llama", **options: Any) -> ModelFile:
    """The same file, in memory."""
    tiny = TinyOptions(**options)
    if (tiny.like or architecture) not in ARCHITECTURES:
        raise ValueError(
            f"{tiny.like or architecture!r} is not one of {', '.join(ARCHITECTURES)}. For a family "
            "of your own, name the nearest of those with like=."
        )
    maker = _Maker(tiny.like or architecture, tiny)
    metadata = {
        "general.architecture": architecture,
        "general.name": f"tiny-{architecture}",
        **{f"{architecture}.{key}": value for key, value in maker.sizes().items()},
        **_vocabulary(tiny),
        **tiny.metadata,
    }
    weights = {weight.name: weight for weight in maker.weights()}
    for name, values in tiny.tensors.items():
        if values is None:
            del weights[name]
        else:
            weights[name] = Weight.from_array(name, values)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return ModelFile(Path(f"tiny-{architecture}.gguf"), metadata, weights)


def _vocabulary(tiny: TinyOptions) -> dict[str, Any]:
    """A byte's token id is its value."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    tokens += [merge.replace(" ", "") for merge in _MERGES] + [*_CONTROLS, *_TAGS]
    tokens += [f"Ġword{number}" for number in range(len(tokens), tiny.vocabulary)]
    kinds = dict.fromkeys(_CONTROLS, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(_TAGS, gguf.TokenType.USER_DEFINED)
    token_types = [kinds.get(token, gguf.TokenType.NORMAL) for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array(token_types, np.int32),
        "tokenizer.ggml.merges": list(_MERGES),
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tiny.chat_template,
    }


class _Maker:
    def __init__(self, architecture: str, tiny: TinyOptions) -> None:
        def whole_blocks(size: int) -> int:
            return size + -size % block_size(tiny.weight_type)

        self.architecture, self.tiny = architecture, tiny
        self.rng = np.random.default_rng(tiny.seed)
        self.hybrid, self.routed = architecture.startswith("qwen35"), architecture.endswith("moe")
        self.layers = tiny.layers or (4 if self.hybrid else 2)
        self.width, self.hidden = whole_blocks(tiny.width), whole_blocks(tiny.hidden)
        self.expert_hidden = whole_blocks(tiny.hidden // 3)

    def sizes(self) -> dict[str, Any]:
        tiny = self.tiny
        sizes: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": tiny.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": tiny.heads,
            "attention.head_count_kv": tiny.kv_heads,
            "attention.key_length": tiny.head_dim,
            "attention.value_length": tiny.head_dim,
            "attention.layer_norm_rms_epsilon": 2.0**-20,
            "rope.freq_base": 10000.0,
        }
        if self.routed:
            sizes |= {
                "expert_count": tiny.experts,
                "expert_used_count": tiny.top_k,
                "expert_feed_forward_length": self.expert_hidden,
                "expert_shared_feed_forward_length": self.hidden,
            }
        if self.hybrid:
            pairs = tiny.head_dim // 8
            sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
            sizes |= {
                "full_attention_interval": 2,
                "rope.dimension_count": 2 * pairs,
                "rope.dimension_sections": np.array(sections, np.int32),
                "ssm.conv_kernel": 4,
                "ssm.state_size": tiny.delta_dim,
                "ssm.group_count": tiny.delta_key_heads,
                "ssm.time_step_rank": tiny.delta_value_heads,
                "ssm.inner_size": tiny.delta_value_heads * tiny.delta_dim,
            }
        return sizes

    def weights(self) -> Iterator[Weight]:
        table = (max(self.tiny.vocabulary, _NAMED_TOKENS), self.width)
        head = self.matrix("token_embd" if self.tiny.tied else "output", *table, gain=2.5)
        if not self.tiny.can_end:
            head.bytes()[_FIRST_MARKER:_NAMED_TOKENS] = 0
        yield head
        if not self.tiny.tied:
            yield self.matrix("token_embd", *table, gain=self.width**0.5)
        yield self.norm("output_norm", self.width)
        for block in range(self.layers):
            mixer = self.delta_net() if self.hybrid and block % 2 == 0 else self.attention()
            norms = ("attn_norm", "post_attention_norm" if self.hybrid else "ffn_norm")
            for weight in (*(self.norm(name, self.width) for name in norms), *mixer, *self.mlps()):
                yield attrs.evolve(weight, name=f"blk.{block}.{weight.name}")

    def attention(self) -> Iterator[Weight]:
        tiny = self.tiny
        inner, cached = tiny.heads * tiny.head_dim, tiny.kv_heads * tiny.head_dim
        for name, rows in (("q", inner * (2 if self.hybrid else 1)), ("k", cached), ("v", cached)):
            yield self.matrix(f"attn_{name}", rows, self.width, gain=2.0 if name == "q" else 1.0)
            if self.architecture == "qwen2":
                yield self.uniform(f"attn_{name}.bias", -0.5, 0.5, rows)
        if self.architecture.startswith("qwen3"):
            yield self.uniform("attn_q_norm.weight", 1.5, 2.5, tiny.head_dim)
            yield self.norm("attn_k_norm", tiny.head_dim)
        yield self.matrix("attn_output", self.width, inner, gain=1.5)

    def delta_net(self) -> Iterator[Weight]:
        tiny = self.tiny
        heads, inner = tiny.delta_value_heads, tiny.delta_value_heads * tiny.delta_dim
        channels = 2 * tiny.delta_key_heads * tiny.delta_dim + inner
        for whole, parts in (
            ("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": inner}),
            ("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        ):
            stacked = self.matrix(whole, sum(parts.values()), self.width)
            first = 0
            for name, rows in () if tiny.stacked else parts.items():
                yield attrs.evolve(stacked.slice_rows(first, first + rows), name=f"{name}.weight")
                first += rows
            if tiny.stacked:
                yield stacked
        yield self.uniform("ssm_conv1d.weight", -0.8, 0.8, channels, 4)
        yield self.uniform("ssm_a", -0.1, -0.01, heads)  # Slow decay: old tokens still matter.
        yield self.uniform("ssm_dt.bias", -1, 1, heads)
        yield self.norm("ssm_norm", tiny.delta_dim)
        yield self.matrix("ssm_out", self.width, inner)

    def mlps(self) -> Iterator[Weight]:
        if not self.routed:
            yield from self.mlp("", self.hidden)
            return
        yield self.matrix("ffn_gate_inp", self.tiny.experts, self.width, gain=2.0, type="F32")
        yield from self.mlp("_exps", self.expert_hidden, self.tiny.experts)
        if self.hybrid:
            yield self.matrix("ffn_gate_inp_shexp", self.width, type="F32")
            yield from self.mlp("_shexp", self.hidden)

    def mlp(self, suffix: str, hidden: int, *experts: int) -> Iterator[Weight]:
        yield self.matrix(f"ffn_gate{suffix}", *experts, hidden, self.width)
        yield self.matrix(f"ffn_up{suffix}", *experts, hidden, self.width)
        yield self.matrix(f"ffn_down{suffix}", *experts, self.width, hidden)

    def matrix(self, name: str, *shape: int, gain: float = 1.0, type: str = "") -> Weight:
        type, deviation = type or self.tiny.weight_type, gain * shape[-1] ** -0.5
        return random_weight(type, shape, self.rng, deviation=deviation, name=f"{name}.weight")

    def norm(self, name: str, width: int) -> Weight:
        return self.uniform(f"{name}.weight", 0.7, 1.3, width)

    def uniform(self, name: str, low: float, high: float, *shape: int) -> Weight:
        return Weight.from_array(name, self.rng.uniform(low, high, shape))
