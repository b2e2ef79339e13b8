"""What the strategy needs to know of a drafter, whichever family it comes from."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from bee_core import ConfigError
from bee_core.contracts.model import Model
from bee_core.contracts.ops import FeedBack, Graph, Linear, Norm, Value
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.drafting import check_vocabulary
from bee_core.models.builder import GraphBuilder


@attrs.frozen(eq=False, kw_only=True)
class Drafter:
    """Two graphs over one cache. Both take a token for each row, and these inputs:

    taps    The target's tapped layers for a committed token. Its last layer comes last.
    state   What predicted the row's token: the target's last layer after its final norm, and from
            then on the drafter's own output. Only `step` has it.
    """

    context: Graph  # Stores the keys and values of committed tokens.
    # Adds a step from an embedding and a state. It returns what the head reads, and the next state.
    step: Callable[[GraphBuilder, Value, Value], tuple[Value, Value]]
    epsilon: float
    head: Weight
    taps: tuple[int, ...]
    # Whether drafts see one another at rising positions, or all stand at the anchor's.
    advances: bool
    table: Weight  # The embeddings.

    def draft_graph(self, head: Weight) -> Graph:
        graph = GraphBuilder(self.epsilon)
        normed, state = self.step(graph, graph.embed(self.table), self._state(graph))
        graph.tap(normed)
        if state is not normed:
            graph.tap(state)
        return graph.finish(graph.linear(graph.select(normed), Linear(head)))

    def chain_graph(self, head: Weight, table: Weight, depth: int) -> Graph:
        """Rows whose token is -1 draft after the row before. Each step settles one more of them."""
        graph = GraphBuilder(self.epsilon)
        given = graph.embed(self.table, placeholder=0), self._state(graph)
        normed, state = self.step(graph, *given)
        for _ in range(depth - 1):
            logits, fed = graph.linear(normed, Linear(head)), [Value(x.width) for x in given]
            graph.add(FeedBack(logits=logits, table=table, state=state, given=given, out=(*fed,)))
            normed, state = self.step(graph, *fed)
        return graph.finish(graph.linear(graph.select(normed), Linear(head)))

    def _state(self, graph: GraphBuilder) -> Value:
        return graph.input("state", self.table.columns)


def final_norm(target: Model) -> Norm:
    return next(op for op in reversed(target.graph.ops) if isinstance(op, Norm))


def check_target(file: ModelFile, target: Model, **needed: tuple[object, object]) -> None:
    """Each keyword pairs what the drafter needs with what the target has."""
    for what, (ours, theirs) in needed.items():
        if ours != theirs:
            name = target.file.path.name
            raise ConfigError(
                f"The drafter {file.path} is for another target: it needs the "
                f"{what.replace('_', ' ')} {ours}, and {name} has {theirs}. Use the one that was "
                f"published with {name}."
            )
    if file is not target.file and "tokenizer.ggml.tokens" in file.metadata:
        check_vocabulary(file, target.file)
