"""GLM-4.5 and later: a few dense layers, then experts with sigmoid routing and a shared one."""

import attrs
import numpy as np

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Mlp
from bee_core.contracts.options import Settings
from bee_core.contracts.vocabulary import Markers
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.models.builder import DecoderLayer, ExpertsBlock
from bee_core.models.decoder import DecoderFile

MARKERS = Markers(stop=("<|user|>", "<|observation|>"))  # Early files name neither.
_SIGMOID = 2


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    if file.count("expert_gating_func", _SIGMOID, minimum=0) not in (0, _SIGMOID):
        raise decoder.unsupported("a router that is not a sigmoid")
    dense = file.count("leading_dense_block_count", 0, minimum=0)
    layers = [
        DecoderLayer(
            attention_norm=decoder.norm(f"blk.{block}.attn_norm"),
            attention=decoder.attention(
                block, head_norms=decoder.has(f"blk.{block}.attn_q_norm.weight")
            ),
            mlp_norm=decoder.norm(f"blk.{block}.post_attention_norm"),
            mlp=decoder.mlp(block) if block < dense else _experts(decoder, block),
        )
        for block in range(decoder.layers)
    ]
    return decoder.stack(layers)


def _experts(decoder: DecoderFile, block: int) -> ExpertsBlock:
    file, routed = decoder.file, decoder.experts(block)
    count, width = routed.router.rows, decoder.width
    hidden = file.count("expert_feed_forward_length") * file.count("expert_shared_count", 1)
    scales = routed.expert_scales.floats() if routed.expert_scales else np.ones(count)
    scales = scales * decoder.factor("expert_weights_scale", 1)
    return attrs.evolve(
        routed,
        sigmoid=True,
        selection_bias=decoder.tensor(f"blk.{block}.exp_probs_b.bias", count),
        expert_scales=Weight.from_array(f"blk.{block}.expert_weights_scale", scales),
        shared=Mlp(
            gate=decoder.linear(f"blk.{block}.ffn_gate_shexp", hidden, width),
            up=decoder.linear(f"blk.{block}.ffn_up_shexp", hidden, width),
            down=decoder.linear(f"blk.{block}.ffn_down_shexp", width, hidden),
        ),
    )
