"""Gemma 3: a norm on both sides of each branch, and five sliding layers for each global one."""

import attrs

from bee_core.contracts.model import Model
from bee_core.contracts.options import Settings
from bee_core.contracts.vocabulary import Markers
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile

from .parts import finish, gelu_mlp, sliding_rope

MARKERS = Markers(stop=("<end_of_turn>",))
_LAYERS_OF_27B = 62


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    window = file.count("attention.sliding_window", 0, minimum=0)
    pattern = f"{file.architecture}.attention.sliding_window_pattern"
    if isinstance(file.metadata.get(pattern, 6), int):  # A period, or else a flag for each layer.
        period = file.count("attention.sliding_window_pattern", 6)
        slides = [int((block + 1) % period != 0) for block in range(decoder.layers)]
    else:
        slides = decoder.each_layer("attention.sliding_window_pattern")
    local_rope = sliding_rope(file, decoder.head_dim)
    # No key says that the 27B scales its scores by another size than that of its heads.
    large = decoder.layers == _LAYERS_OF_27B
    scale = (decoder.width // decoder.heads if large else decoder.head_dim) ** -0.5

    graph, x = decoder.begin()
    x = graph.elementwise("multiply", x, decoder.width**0.5)
    outputs = []
    for block in range(decoder.layers):
        name, sliding = f"blk.{block}", window and slides[block]
        attention = decoder.attention(block, head_norms=True)
        branch = graph.attention(
            graph.norm(x, decoder.norm(f"{name}.attn_norm")),
            attrs.evolve(attention, scale=attention.scale or scale),
            layer=block,
            rope=local_rope if sliding else decoder.rope,
            window=window if sliding else None,
        )
        x = graph.norm(branch, decoder.norm(f"{name}.post_attention_norm"), residual=x)
        normed = graph.norm(x, decoder.norm(f"{name}.ffn_norm"))
        branch = graph.feed_forward(normed, gelu_mlp(decoder.mlp(block)))
        x = graph.norm(branch, decoder.norm(f"{name}.post_ffw_norm"), residual=x)
        outputs.append(x)
    return finish(decoder, graph, outputs)
