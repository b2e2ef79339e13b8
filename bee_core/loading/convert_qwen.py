"""Convert the Qwen families. Qwen 3.5 and later keep their multi-token prediction block."""

from __future__ import annotations

from collections.abc import Iterator

import gguf
import numpy as np

from ..contracts.conversion import Tensor
from .convert_model import DecoderConversion, reorder_columns

_MTP_NORMS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


class Qwen2(DecoderConversion):
    architecture, adjacent_rope = "qwen2", False


class Qwen3(Qwen2):
    architecture, head_norms = "qwen3", True


class Qwen35(Qwen3):
    architecture, partial_rope = "qwen35", True
    _predictors = 0  # Counted in the weights: fine-tunes drop the block but keep its setting.

    @property
    def blocks(self) -> int:
        return self.layers + self._predictors

    @property
    def rope_channels(self) -> int:
        return int(self.head_dim * min(self.number("partial_rotary_factor", 0.25), 1))

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        super().write_keys(writer)
        sections = self.get("mrope_section", [11, 11, 10])
        counts = isinstance(sections, list) and all(n in range(2**16) for n in sections)
        if not counts or len(sections) != 3:
            raise self.checkpoint.damaged("has an mrope_section that is not three counts")
        writer.add_rope_dimension_sections([*map(int, sections), 0])
        value_heads = self.count("linear_num_value_heads")
        writer.add_ssm_conv_kernel(self.count("linear_conv_kernel_dim"))
        writer.add_ssm_state_size(self.count("linear_key_head_dim"))
        writer.add_ssm_group_count(self.count("linear_num_key_heads"))
        writer.add_ssm_time_step_rank(value_heads)
        writer.add_ssm_inner_size(value_heads * self.count("linear_value_head_dim"))
        writer.add_full_attention_interval(self.count("full_attention_interval", 4))
        recurrent = [self._is_recurrent(block) for block in range(self.blocks)]
        writer.add_array(f"{self.architecture}.attention.recurrent_layers", recurrent)
        if self._predictors:
            writer.add_nextn_predict_layers(self._predictors)

    def _is_recurrent(self, block: int) -> bool:
        if block >= self.layers:
            return False
        kinds = self.get("layer_types")
        if kinds is None:
            return (block + 1) % self.count("full_attention_interval", 4) != 0
        if not isinstance(kinds, list) or len(kinds) != self.layers:
            raise self.checkpoint.damaged(f"has layer_types unfit for {self.layers} layers")
        return bool(kinds[block] == "linear_attention")

    def model(self) -> Iterator[Tensor]:
        yield from super().model()
        while self.has(f"mtp.layers.{self._predictors}.input_layernorm.weight"):
            yield from self.layer(self.blocks, f"mtp.layers.{self._predictors}")
            self._predictors += 1
        if self._predictors:
            name = f"blk.{self.layers}.nextn"
            yield from self.module(f"{name}.eh_proj", "mtp.fc", self.width, 2 * self.width)
            for norm, source in _MTP_NORMS.items():
                yield from self.norm(f"{name}.{norm}", f"mtp.{source}", self.width)

    def layer(self, block: int, source: str) -> Iterator[Tensor]:
        name, width = f"blk.{block}", self.width
        yield from self.norm(f"{name}.attn_norm", f"{source}.input_layernorm", width)
        if self._is_recurrent(block):
            yield from self._delta_net(name, f"{source}.linear_attn")
        else:
            yield from self.attention(name, f"{source}.self_attn", gated=True)
        yield from self.norm(
            f"{name}.post_attention_norm", f"{source}.post_attention_layernorm", width
        )
        yield from self._feed_forward(name, f"{source}.mlp")

    def _feed_forward(self, name: str, source: str) -> Iterator[Tensor]:
        return self.mlp(name, source, self.count("intermediate_size"))

    def norm(self, name: str, source: str, width: int) -> Iterator[Tensor]:
        """Checkpoints store a norm's weight less one."""
        weight = self.take(f"{source}.weight", width)
        yield Tensor(f"{name}.weight", (width,), (weight,), change=lambda values: values + 1)

    def _delta_net(self, name: str, source: str) -> Iterator[Tensor]:
        key_heads, heads = self.count("linear_num_key_heads"), self.count("linear_num_value_heads")
        size, taps = self.count("linear_value_head_dim"), self.count("linear_conv_kernel_dim")
        keys, inner = 2 * key_heads * self.count("linear_key_head_dim"), heads * size
        if heads % key_heads:
            raise self.checkpoint.damaged(f"has {heads} value heads for {key_heads} key heads")
        convolution = self.take(f"{source}.conv1d.weight", keys + inner, 1, taps)

        # A checkpoint keeps a key head's value heads together. In a GGUF the key heads take turns.
        by_head = np.arange(heads).reshape(key_heads, -1).T.ravel()
        by_value = np.arange(inner).reshape(heads, size)[by_head].ravel()
        by_channel = np.concatenate([np.arange(keys), keys + by_value])
        for part, module, order in (
            ("attn_qkv", "qkv", by_channel),
            ("attn_gate", "z", by_value),
            ("ssm_beta", "b", by_head),
            ("ssm_alpha", "a", by_head),
        ):
            yield from self.module(
                f"{name}.{part}", f"{source}.in_proj_{module}", len(order), self.width, order=order
            )
        shape = (keys + inner, taps)
        yield Tensor(
            f"{name}.ssm_conv1d.weight", shape, (convolution,), rows=by_channel, exact=True
        )
        decay, bias = self.take(f"{source}.A_log", heads), self.take(f"{source}.dt_bias", heads)
        yield Tensor(f"{name}.ssm_a", (heads,), (decay,), change=lambda a: -np.exp(a[:, by_head]))
        yield Tensor(f"{name}.ssm_dt.bias", (heads,), (bias,), change=reorder_columns(by_head))
        yield from self.module(f"{name}.ssm_norm", f"{source}.norm", size)
        out = self.take(f"{source}.out_proj.weight", self.width, inner)
        yield Tensor(f"{name}.ssm_out.weight", out.shape, (out,), change=reorder_columns(by_value))


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        super().write_keys(writer)
        writer.add_expert_count(self.count("num_experts"))
        writer.add_expert_used_count(self.count("num_experts_per_tok"))
        writer.add_expert_feed_forward_length(self.count("moe_intermediate_size"))
        writer.add_expert_shared_feed_forward_length(self.count("shared_expert_intermediate_size"))

    def _feed_forward(self, name: str, source: str) -> Iterator[Tensor]:
        count, width = self.count("num_experts"), self.width
        for part, module, rows in (("inp", "gate", count), ("inp_shexp", "shared_expert_gate", 1)):
            router = self.take(f"{source}.{module}.weight", rows, width)
            yield Tensor(f"{name}.ffn_gate_{part}.weight", router.shape, (router,), exact=True)
        yield from self._experts(name, f"{source}.experts", count)
        shared = self.count("shared_expert_intermediate_size")
        yield from self.mlp(name, f"{source}.shared_expert", shared, "_shexp")

    def _experts(self, name: str, source: str, count: int) -> Iterator[Tensor]:
        """A checkpoint has them one by one, or all in two tensors."""
        hidden, width = self.count("moe_intermediate_size"), self.width
        if not self.has(f"{source}.gate_up_proj"):
            for part in ("gate", "up", "down"):
                shape = (width, hidden) if part == "down" else (hidden, width)
                each = (self.take(f"{source}.{n}.{part}_proj.weight", *shape) for n in range(count))
                yield Tensor(f"{name}.ffn_{part}_exps.weight", (count, *shape), tuple(each))
            return
        both = self.take(f"{source}.gate_up_proj", count, 2 * hidden, width)
        halves = np.arange(both.rows).reshape(count, 2, hidden)
        for half, part in enumerate(("gate", "up")):
            rows = halves[:, half].ravel()
            yield Tensor(
                f"{name}.ffn_{part}_exps.weight", (count, hidden, width), (both,), rows=rows
            )
        down = self.take(f"{source}.down_proj", count, width, hidden)
        yield Tensor(f"{name}.ffn_down_exps.weight", down.shape, (down,))
