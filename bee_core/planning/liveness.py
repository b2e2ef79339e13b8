"""How long each value of a graph is needed."""

from ..contracts.ops import Graph, Op, Value


def last_uses(graph: Graph) -> dict[Op, list[Value]]:
    """For each op, the values whose memory is free once it has run. The result's never is."""
    last = {value: op for op in graph.ops for value in (*op.reads(), *op.writes())}
    ending: dict[Op, list[Value]] = {op: [] for op in graph.ops}
    for value, op in last.items():
        if value is not graph.result:
            ending[op].append(value)
    return ending
