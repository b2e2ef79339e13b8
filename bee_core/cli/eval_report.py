"""The table and the plot of `bee eval`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..contracts.errors import ConfigError
from ..files import expanded, replacing

Row = Mapping[str, Any]

HEADINGS = ("K", "V", "Cache MiB", "Of f16", "Mean KLD", "Median", "99.9%", "Top-1", "Perplexity")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
LEAST_PLOTTED = 1e-7  # A logarithmic axis has no zero.


def table(baseline: Row, rows: Sequence[Row]) -> str:
    """Markdown that also lines up in a terminal. The first row is f16's."""
    lines = [HEADINGS] + [
        (
            row["cache_type_k"],
            row["cache_type_v"],
            f"{row['cache_bytes'] / 2**20:,.1f}",
            f"{row['cache_bytes'] / max(baseline['cache_bytes'], 1):.0%}",
            *(f"{row[name]:.5f}" for name in ("mean_kld", "median_kld", "p999_kld")),
            f"{row['top1']:.1%}",
            f"{row['perplexity']:.3f}",
        )
        for row in (baseline, *_compressed(rows))
    ]
    columns = []
    for number, cells in enumerate(zip(*lines, strict=True)):
        width = max(3, *map(len, cells))
        heading, *body = (cell.ljust(width) if number < 2 else cell.rjust(width) for cell in cells)
        columns.append([heading, "-" * (width - 1) + ("-" if number < 2 else ":"), *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def check_plot(path: Path) -> Path:
    """Refuse now a plot that could not be drawn after minutes of measuring."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ConfigError(
            f"--plot got {str(path)!r}. End the name in {' or '.join(PLOT_SUFFIXES)}."
        )
    path = expanded(path)
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"Cannot write the plot to {path}. Name a file in a writable folder.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")
    return path


def plot(path: Path, title: str, baseline: Row, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure  # Without pyplot, it needs no display.

    figure = Figure(figsize=(7.5, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    shown = sorted(_compressed(rows) or rows, key=lambda row: row["mean_kld"])
    for number, row in enumerate(shown):
        point = (row["cache_bytes"] / 2**20, max(row["mean_kld"], LEAST_PLOTTED))
        name = " / ".join(dict.fromkeys((row["cache_type_k"], row["cache_type_v"])))
        axes.plot(*point, "o", color="tab:blue")
        # Neighbours in divergence take opposite sides, so that their names do not collide.
        side = -1 if number % 2 else 1
        axes.annotate(
            name,
            point,
            xytext=(6 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize=8,
        )
    axes.margins(x=0.15)
    axes.set_yscale("log")
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(f"Cache in MiB, window included (f16: {baseline['cache_bytes'] / 2**20:,.1f})")
    axes.set_ylabel("Mean KL divergence from f16")
    axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def _compressed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if {row["cache_type_k"], row["cache_type_v"]} != {"f16"}]
