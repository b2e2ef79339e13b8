"""SmolLM3: Llama, except that every fourth layer has no RoPE."""

from bee_core.contracts.model import Model
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings, adjacent_rope=True)
    rotated = decoder.each_layer("attention.rope_pattern", lambda block: (block + 1) % 4 != 0)
    graph, x = decoder.begin()
    outputs = []
    for block in range(decoder.layers):
        layer = decoder.layer(block, decoder.attention(block), decoder.mlp(block))
        x = graph.decoder_layer(
            x, layer, layer=block, rope=decoder.rope if rotated[block] else None
        )
        outputs.append(x)
    return decoder.finish(graph, outputs)
