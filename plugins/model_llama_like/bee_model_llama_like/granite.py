"""Granite 3 and Granite 4's dense models: Llama, with a constant on each stage."""

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Value
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings, adjacent_rope=True)  # It reads attention.scale too.
    if experts := file.count("expert_count", 0, minimum=0):
        raise decoder.unsupported(f"{experts} experts")
    # Granite's converter turns RoPE off with this key.
    rope = decoder.rope if file.number("rope.scaling.finetuned", True) else None
    branch_scale = decoder.factor("residual_scale", 1)
    graph, x = decoder.begin()

    def times(value: Value, factor: float) -> Value:
        return value if factor == 1 else graph.elementwise("multiply", value, factor)

    x = times(x, decoder.factor("embedding_scale", 1))
    outputs = []
    for block in range(decoder.layers):
        normed = graph.norm(x, decoder.norm(f"blk.{block}.attn_norm"))
        branch = graph.attention(normed, decoder.attention(block), layer=block, rope=rope)
        x = graph.elementwise("add", times(branch, branch_scale), x)
        normed = graph.norm(x, decoder.norm(f"blk.{block}.ffn_norm"))
        branch = graph.feed_forward(normed, decoder.mlp(block))
        x = graph.elementwise("add", times(branch, branch_scale), x)
        outputs.append(x)
    divisor = decoder.factor("logit_scale", 1)
    return decoder.finish(graph, outputs, after_head=lambda logits: times(logits, 1 / divisor))
