"""Qwen3-VL: Qwen 3.5's tower, some of whose inner layers also feed the model (DeepStack).

Each such layer's output goes through a merger of its own. The k-th result is added to the image's
rows after the language model's k-th layer.
"""

from __future__ import annotations

import functools

import numpy as np

from bee_core.contracts.media import MediaContext
from bee_core.contracts.ops import Mlp, Value
from bee_core.models.builder import GraphBuilder

from .projector import Projector
from .qwen import Qwen


class Qwen3VL(Qwen):
    title = "Qwen3-VL"

    def __init__(self, projector: Projector, context: MediaContext) -> None:
        super().__init__(projector, context)
        marked = projector.file.metadata.get("clip.vision.is_deepstack_layers")
        if not isinstance(marked, np.ndarray) or len(marked) != projector.layers:
            raise projector.file.damaged("does not say which of its layers are DeepStack layers")
        self.tapped = tuple(np.flatnonzero(marked).tolist())

    def project(self, graph: GraphBuilder, merged: Value) -> Value:
        projector, size = self.projector, self.projector.width * self.merge**2
        vectors = [super().project(graph, graph.slice(merged, 0, size))]
        for place, layer in enumerate(self.tapped, start=1):
            name = f"v.deepstack.{layer}"
            x = graph.slice(merged, place * size, (place + 1) * size)
            x = graph.norm(x, *projector.norm(f"{name}.norm", size), centred=True)
            up, down = projector.linear(f"{name}.fc1"), projector.linear(f"{name}.fc2")
            vectors.append(graph.feed_forward(x, Mlp(None, up, down, "gelu")))
        return functools.reduce(graph.concatenate, vectors)
