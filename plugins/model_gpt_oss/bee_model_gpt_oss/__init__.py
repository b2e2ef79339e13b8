"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with a sink for each head."""

import attrs

from bee_core import hookimpl
from bee_core.contracts.model import Architecture, Model
from bee_core.contracts.options import Settings
from bee_core.contracts.vocabulary import Markers
from bee_core.contracts.weights import ModelFile
from bee_core.models.builder import DecoderLayer
from bee_core.models.decoder import DecoderFile

BEE_CONTRACT = 2

# A reply holds several messages, and <|end|> only parts them.
MARKERS = Markers(stop=("<|return|>", "<|call|>"), never_stop=("<|end|>",))


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings, assumed={"rope.scaling.yarn_truncate": False})
    window = file.count("attention.sliding_window")
    graph, x = decoder.begin()
    outputs = []
    for block in range(decoder.layers):
        sinks = decoder.tensor(f"blk.{block}.attn_sinks.weight", decoder.heads)
        routed = decoder.experts(block)
        clamped = attrs.evolve(routed.experts, activation="clamped_swiglu")
        layer = DecoderLayer(
            attention_norm=decoder.norm(f"blk.{block}.attn_norm"),
            attention=attrs.evolve(decoder.attention(block), sink_logits=sinks),
            mlp_norm=decoder.norm(f"blk.{block}.post_attention_norm"),
            mlp=attrs.evolve(routed, experts=clamped),
        )
        slides = block % 2 == 0
        x = graph.decoder_layer(
            x, layer, layer=block, rope=decoder.rope, window=window if slides else None
        )
        outputs.append(x)
    return decoder.finish(graph, outputs)


@hookimpl
def bee_architectures() -> list[Architecture]:
    return [Architecture("gpt-oss", describe, markers=MARKERS)]
