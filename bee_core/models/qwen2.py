"""Qwen2 and Qwen2.5: Llama's layers, with biases on the query, key and value."""

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    layers = [
        decoder.layer(block, decoder.attention(block), decoder.mlp(block))
        for block in range(decoder.layers)
    ]
    return decoder.stack(layers)
