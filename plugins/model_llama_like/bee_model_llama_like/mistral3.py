"""Ministral 3, Devstral 2 and Mistral Small 3: Llama, with queries that grow with the position."""

import attrs

from bee_core.contracts.model import Model
from bee_core.contracts.ops import PositionScale
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings, adjacent_rope=True)
    if experts := file.count("expert_count", 0, minimum=0):
        raise decoder.unsupported(f"{experts} experts")
    growth = None
    if strength := decoder.factor("attention.temperature_scale", 0):
        growth = PositionScale(strength, file.count("rope.scaling.original_context_length"))
    layers = []
    for block in range(decoder.layers):
        attention = attrs.evolve(decoder.attention(block), position_scale=growth)
        layers.append(decoder.layer(block, attention, decoder.mlp(block)))
    return decoder.stack(layers)
