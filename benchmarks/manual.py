"""Keep results.json, and the manual's tables and plots that show it, in step.

    python benchmarks/manual.py    rewrites and redraws them all, and measures nothing

A page marks a table's place with the lines `<!-- bench: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import cache_quality
import cache_speed
import cpu_vs_peer
import plots
import server_speed
import startup
from commands import HERE

RESULTS = HERE / "results.json"
DOCS = HERE.parent / "docs"
DECIMALS = 5


class Result(TypedDict):
    machine: str
    peer: str
    rows: Mapping[str, Any]


class Place(NamedTuple):
    page: str
    markdown: Callable[[Any], str]
    shows_peer: bool


PLACES = {
    "peer": Place("performance.md", cpu_vs_peer.markdown, shows_peer=True),
    "large": Place("performance.md", cpu_vs_peer.markdown, shows_peer=True),
    "depth": Place("performance.md", cache_speed.markdown, shows_peer=True),
    "parallel": Place("performance.md", server_speed.markdown, shows_peer=False),
    "startup": Place("performance.md", startup.sentence, shows_peer=True),
    "quality": Place("kv-cache.md", cache_quality.markdown, shows_peer=False),
}


def section(name: str, result: Result) -> str:
    place = PLACES[name]
    beside = f", beside {result['peer']}" if place.shows_peer else ""
    return f"Measured on {result['machine']}{beside}:\n\n{place.markdown(result['rows'])}"


def with_section(page: str, name: str, result: Result) -> str:
    marked = re.search(rf"<!-- bench: {name} -->\n(.*?)<!-- end -->", page, re.S)
    if not marked:
        raise SystemExit(f"docs/{PLACES[name].page} has lost the line <!-- bench: {name} -->.")
    return f"{page[: marked.start(1)]}{section(name, result)}\n{page[marked.end(1) :]}"


def read_results() -> dict[str, Result]:
    results: dict[str, Result] = json.loads(RESULTS.read_text())
    return results


def publish(name: str, result: Result) -> None:
    """Replace one table's figures everywhere."""
    rounded = json.loads(json.dumps(result), parse_float=lambda x: round(float(x), DECIMALS))
    RESULTS.write_text(json.dumps(read_results() | {name: rounded}, indent=1) + "\n")
    rewrite()


def rewrite() -> None:
    results = read_results()
    for name, result in results.items():
        path = DOCS / PLACES[name].page
        path.write_text(with_section(path.read_text("utf-8"), name, result), "utf-8")
    peer, depth, images = results["peer"], results["depth"], DOCS / "images"
    plots.draw_cpu(images / "cpu-speed.svg", peer["machine"], peer["rows"])
    plots.draw_depth(images / "cache-speed.svg", depth["machine"], depth["rows"])
    plots.draw_gpu(images / "cuda-speed.svg", (DOCS / "cuda.md").read_text("utf-8"))


if __name__ == "__main__":
    rewrite()
