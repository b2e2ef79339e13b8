"""What can be found out about the Metal backend without a Mac.

python benchmarks/metal.py count MODEL.gguf     bytes and dispatches for a token, from the header
python benchmarks/metal.py greedy MODEL.gguf    greedy tokens under the emulator, beside the CPU's
"""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from pathlib import Path

from bee_backend_metal import METAL
from bee_backend_metal.gpu import Launch
from bee_backend_metal.lowering.graph import lower
from bee_backend_metal.resources import Resources
from bee_backend_metal.tables import Shape, count_splits
from bee_backend_metal.weights import WeightStore

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import PagedCache, Program
from bee_core.planning.blueprint import Blueprint
from bee_core.planning.sources import Sources
from bee_core.plugins.registry import Registry

CASES = (("f16", 0), ("f16", 16384), ("turbo3", 16384))  # A cache type, and tokens in it.


def cache_bytes(program: Program, depth: int) -> int:
    """What the query at cache index `depth` reads, in pages and in the exact window."""
    assert isinstance(program.cache, PagedCache)
    pages = program.cache.paged(depth)
    exact = sum(2 * (layer.k.width + layer.v.width) for layer in program.cache_layers())
    return pages * program.page_bytes() + (depth + 1 - pages * PAGE_TOKENS) * exact


def count(model: str, bandwidth: float) -> None:
    registry = Registry.discover()
    print(f"cache   depth  dispatches  weights GB  cache GB  ceiling at {bandwidth:g} GB/s")
    for cache, depth in CASES:
        settings = registry.settings(
            model=model, ctx_size=depth + 256, cache_type_k=cache, cache_type_v=cache
        )
        program = Blueprint.draw(Sources.open(registry, settings), settings, METAL).program
        if any(op.kind == "Experts" for op in program.ops()):
            sys.exit("A token reads only some of a model's experts. Name a dense model.")
        store = WeightStore()
        one_token = Shape("main", False, 1, 1, 1, 1, count_splits(depth + 1), 1)
        steps = lower(Resources(program, store), one_token).steps
        launches = [step for step in steps if isinstance(step, Launch)]
        held = set(store.buffers)
        bound = (buffer for launch in launches for buffer in launch.buffers.values())
        weights = sum(getattr(buffer, "nbytes", 0) for buffer in bound if buffer in held) / 1e9
        cached = cache_bytes(program, depth) / 1e9
        print(
            f"{cache:<7}{depth:>6}{len(launches):>12}{weights:>12.2f}{cached:>10.2f}"
            f"{bandwidth / (weights + cached):>8.1f} tokens/s (an estimate)"
        )


def greedy(model: str, steps: int) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "plugins" / "backend_metal" / "tests"))
    emulator = importlib.import_module("metal_emulator")
    chat, replies = [{"role": "user", "content": "Why do bees dance?"}], []
    for backend in ("cpu", "metal"):
        began = time.perf_counter()
        with emulator.load(model, backend=backend, ctx_size=256, threads=1) as engine:
            reply = engine.generate(chat, max_tokens=steps, temperature=0)
        replies.append(reply.tokens)
        print(f"{backend:<6}{reply.tokens} {reply.text!r} in {time.perf_counter() - began:.0f} s")
    if replies[0] != replies[1]:
        sys.exit("The tokens differ.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=("count", "greedy"))
    parser.add_argument("model")
    parser.add_argument("--bandwidth", type=float, default=120, help="GB/s; an M4 has 120")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.task == "count":
        count(arguments.model, arguments.bandwidth)
    else:
        greedy(arguments.model, arguments.steps)


if __name__ == "__main__":
    main()
