"""Phi-3, Phi-3.5 and Phi-4: Llama with stacked matrices, and RoPE factors for two lengths."""

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Mlp
from bee_core.contracts.options import Settings
from bee_core.contracts.vocabulary import Markers
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile

MARKERS = Markers(strip_after=("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"))


def describe(file: ModelFile, settings: Settings) -> Model:
    # Cached keys cannot change their factors on the way, so the context's size chooses them.
    trained = file.count("context_length")
    original = file.count("rope.scaling.original_context_length", trained)
    length = "long" if (settings.get("ctx_size") or trained) > original else "short"
    decoder = DecoderFile(file, settings, rope_factors=f"rope_factors_{length}.weight")
    decoder.ignore("rope_factors_")
    hidden = file.count("feed_forward_length")
    window = file.count("attention.sliding_window", 0, minimum=0)

    graph, x = decoder.begin()
    outputs = []
    for block in range(decoder.layers):
        gate, up = decoder.projections(block, "ffn_up", ffn_gate=hidden, ffn_up=hidden)
        mlp = Mlp(gate, up, decoder.linear(f"blk.{block}.ffn_down", decoder.width, hidden))
        x = graph.decoder_layer(
            x,
            decoder.layer(block, decoder.attention(block), mlp),
            layer=block,
            rope=decoder.rope,
            window=window if 0 < window < trained else None,
        )
        outputs.append(x)
    return decoder.finish(graph, outputs)
