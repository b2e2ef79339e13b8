"""The bar charts of docs/performance.md."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from cache_speed import PEER_PREFIX, Plan, Speed
from cpu_vs_peer import Comparison
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BEE_COLOUR, PEER_COLOUR = "#e09f00", "#7b8794"
GPU_TESTS = ("Decode", "16 rows", "Prefill")
GPU_ROW = re.compile(r"^\| ([^|]+) \|" + r" ([\d,]+) \|" * 2 * len(GPU_TESTS) + "$", re.M)

Pair = tuple[float, float]  # Bee's rate, and the peer's.


def draw_cpu(path: Path, machine: str, models: Mapping[str, Comparison]) -> None:
    panels: dict[str, list[Pair]] = {}
    for found in models.values():
        for test, rates in found["rates"].items():
            panels.setdefault(test, []).append((rates["bee"], rates["peer"]))
    _draw_ratios(path, machine, list(models), panels, "llama.cpp")


def draw_gpu(path: Path, page: str) -> None:
    """From the full rows of the table in docs/cuda.md, where a row may leave out its shape."""
    labels, shape = [], ""
    panels: dict[str, list[Pair]] = {test: [] for test in GPU_TESTS}
    for label, *cells in GPU_ROW.findall(page):
        *named, depth, cache = label.split(", ")
        shape = named[0].split()[0] if named else shape
        labels.append(shape if depth == "0" else f"{shape} at {depth}, {cache}")
        rates = [int(cell.replace(",", "")) for cell in cells]
        for pairs, bee, peer in zip(panels.values(), rates[::2], rates[1::2], strict=True):
            pairs.append((bee, peer))
    if not labels:
        raise SystemExit("docs/cuda.md has no table of speeds in the form that plots.py reads.")
    _draw_ratios(path, "H100, random weights", labels, panels, "Best peer with that cache")


def draw_depth(path: Path, machine: str, speeds: Mapping[str, Speed]) -> None:
    figure = _figure(1.2 + 0.26 * len(speeds))
    names = sorted(speeds, key=lambda name: -speeds[name]["decode"])
    colours = [PEER_COLOUR if name.startswith(PEER_PREFIX) else BEE_COLOUR for name in names]
    decode, prefill = figure.subplots(1, 2, sharey=True)
    for axes, title, rates in (
        (decode, "Decode", [speeds[name]["decode"] for name in names]),
        (prefill, "Prefill", [speeds[name]["prefill"] for name in names]),
    ):
        axes.bar_label(axes.barh(names, rates, color=colours), fmt="%.1f", padding=3)
        _tidy(axes, title)
    decode.invert_yaxis()
    figure.suptitle(f"Tokens per second at depth {Plan().depth:,}: {machine}")
    _save(figure, path)


def _draw_ratios(
    path: Path, title: str, labels: Sequence[str], panels: Mapping[str, Sequence[Pair]], peer: str
) -> None:
    """Rates differ a hundredfold between models, so each pair of bars has a scale of its own."""
    figure = _figure(1.4 + 0.5 * len(labels))
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (test, pairs) in zip(all_axes, panels.items(), strict=True):
        for side, (name, colour) in enumerate((("Bee", BEE_COLOUR), (peer, PEER_COLOUR))):
            places = [row - 0.19 + 0.38 * side for row in range(len(pairs))]
            lengths = [pair[side] / max(pair) for pair in pairs]
            bars = axes.barh(places, lengths, 0.36, color=colour, label=name)
            axes.bar_label(bars, [_rate(pair[side]) for pair in pairs], padding=3)
        _tidy(axes, test)
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].invert_yaxis()
    handles, names = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Tokens per second, each pair to its own scale: {title}")
    _save(figure, path)


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 or isinstance(rate, int) else f"{rate:.1f}"


def _figure(height: float) -> Figure:
    return Figure(figsize=(8.5, height), layout="constrained")


def _tidy(axes: Axes, title: str) -> None:
    axes.set(title=title, xticks=[])
    axes.margins(x=0.3, y=0.02)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _save(figure: Figure, path: Path) -> None:
    # Text stays text, which keeps the file small, and the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bee"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
