"""Tables in Markdown, for the benchmarks' output and the manual."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column names each row, and the others hold numbers."""
    rule = "|---|" + "--:|" * (len(headings) - 1)
    return "\n".join([_line(headings), rule, *map(_line, rows)])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
