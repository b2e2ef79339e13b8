"""Give the target's stages the second graph that a media encoder's rows run through."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ..contracts.media import PICTURE_GRAPH
from .placement import Stage


def with_picture_graph(stages: Sequence[Stage], pictured: Sequence[Stage]) -> tuple[Stage, ...]:
    """`pictured` are that graph's own stages, placed alike. Offloaded ops are the same in both."""

    def joined(stage: Stage, other: Stage) -> Stage:
        if stage.role == "offloaded":
            return stage
        graphs = {**stage.program.graphs, PICTURE_GRAPH: other.program.graphs["main"]}
        return attrs.evolve(stage, program=attrs.evolve(stage.program, graphs=graphs))

    return tuple(joined(*pair) for pair in zip(stages, pictured, strict=True))
