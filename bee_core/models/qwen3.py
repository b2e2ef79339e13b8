"""Qwen3: Llama's layers, with an RMS norm on each query and key head."""

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    layers = [
        decoder.layer(block, decoder.attention(block, head_norms=True), decoder.mlp(block))
        for block in range(decoder.layers)
    ]
    return decoder.stack(layers)
