"""Qwen3 MoE: the layers of Qwen3, with routed experts in place of the MLP."""

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    layers = [
        decoder.layer(block, decoder.attention(block, head_norms=True), decoder.experts(block))
        for block in range(decoder.layers)
    ]
    return decoder.stack(layers)
