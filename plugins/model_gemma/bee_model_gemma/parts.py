"""What Gemma 3 and Gemma 4 share."""

from collections.abc import Sequence

import attrs

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Mlp, Rope, Value
from bee_core.contracts.weights import ModelFile
from bee_core.models.builder import GraphBuilder
from bee_core.models.decoder import DecoderFile
from bee_core.models.rope import make_rope


def gelu_mlp(mlp: Mlp) -> Mlp:
    return attrs.evolve(mlp, activation="gelu_tanh")


def sliding_rope(file: ModelFile, head_dim: int) -> Rope:
    """Sliding layers never see far, so no scaling applies to them."""
    channels = file.count("rope.dimension_count_swa", head_dim, minimum=2)
    base = file.number("rope.freq_base_swa", 10000.0)
    if base <= 1 or channels % 2 or channels > head_dim:
        raise file.damaged(f"rotates {channels} channels of its sliding layers at base {base}")
    return make_rope(channels, base)


def finish(decoder: DecoderFile, graph: GraphBuilder, outputs: Sequence[Value]) -> Model:
    """Add the head, and the soft cap on its logits if the file has one."""
    cap = decoder.factor("final_logit_softcapping", 0)

    def capped(logits: Value) -> Value:
        return graph.elementwise("soft_cap", logits, cap) if cap else logits

    return decoder.finish(graph, outputs, after_head=capped)
