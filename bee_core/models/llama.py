"""Llama 2 and 3, Mistral, SmolLM2 and their kin."""

from ..contracts.model import Model
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    # Converters reorder this family's query and key rows, so that RoPE pairs are neighbours.
    decoder = DecoderFile(file, settings, adjacent_rope=True)
    if experts := file.count("expert_count", 0, minimum=0):
        raise decoder.unsupported(f"{experts} experts")
    layers = [
        decoder.layer(block, decoder.attention(block), decoder.mlp(block))
        for block in range(decoder.layers)
    ]
    return decoder.stack(layers)
