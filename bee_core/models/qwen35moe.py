"""Qwen 3.5 and 3.6 MoE: the hybrid's layers, with routed experts and one gated shared expert."""

import attrs

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .builder import ExpertsBlock
from .decoder import DecoderFile
from .qwen35 import describe_hybrid


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)

    def experts(block: int) -> ExpertsBlock:
        # Converters store the gate's single row as a vector or as a matrix.
        name, row = f"blk.{block}.ffn_gate_inp_shexp.weight", (1, decoder.width)
        gate = decoder.tensor(name, *(row[1:] if len(file.weight(name).shape) == 1 else row))
        return attrs.evolve(
            decoder.experts(block),
            shared=decoder.mlp(block, "_shexp", "expert_shared_feed_forward_length"),
            shared_gate=attrs.evolve(gate, shape=row),
        )

    return describe_hybrid(decoder, experts)
