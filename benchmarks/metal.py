"""What can be found out about the Metal backend without a Mac.

python benchmarks/metal.py count MODEL.gguf       bytes and dispatches for a token, from the header
python benchmarks/metal.py operations MODEL.gguf  operations for each weight and each cached value
python benchmarks/metal.py greedy MODEL.gguf      greedy tokens under the emulator, beside the CPU's
"""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
import time
from pathlib import Path
from types import ModuleType

from bee_backend_metal import METAL, fragments
from bee_backend_metal.gpu import Launch
from bee_backend_metal.lowering.graph import lower
from bee_backend_metal.resources import Resources
from bee_backend_metal.sources import BLOCKS, WEIGHT_TYPES, Library
from bee_backend_metal.tables import Shape, count_splits
from bee_backend_metal.weights import WeightStore

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import PagedCache, Program
from bee_core.planning.blueprint import Blueprint
from bee_core.planning.sources import Sources
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import installed

CASES = (("f16", 0), ("f16", 16384), ("turbo3", 16384))  # A cache type, and tokens in it.
# An M4's 10 cores have 128 lanes each, at about 1.5 GHz.
OPERATIONS_PER_SECOND = 10 * 128 * 1.5e9


def emulator(module: str = "") -> ModuleType:
    sys.path.insert(0, str(Path(__file__).parents[1] / "plugins" / "backend_metal" / "tests"))
    return importlib.import_module(f"metal_emulator{module}")


def dense_program(model: str, cache: str = "f16", depth: int = 0) -> Program:
    registry = Registry.discover()
    settings = registry.settings(
        model=model, ctx_size=depth + 256, cache_type_k=cache, cache_type_v=cache
    )
    program = Blueprint.draw(Sources.open(registry, settings), settings, METAL).program
    if any(op.kind == "Experts" for op in program.ops()):
        sys.exit("A token reads only some of a model's experts. Name a dense model.")
    return program


def launches(resources: Resources, rows: int, depth: int = 0) -> list[Launch]:
    shape = Shape("main", False, rows, rows, 1, rows, count_splits(depth + rows), 1)
    return [step for step in lower(resources, shape).steps if isinstance(step, Launch)]


def cache_bytes(program: Program, depth: int) -> int:
    """What the query at cache index `depth` reads, in pages and in the exact window."""
    assert isinstance(program.cache, PagedCache)
    pages = program.cache.paged(depth)
    exact = sum(2 * (layer.k.width + layer.v.width) for layer in program.cache_layers())
    return pages * program.page_bytes() + (depth + 1 - pages * PAGE_TOKENS) * exact


def count(model: str, bandwidth: float) -> None:
    print(f"cache   depth  dispatches  weights GB  cache GB  ceiling at {bandwidth:g} GB/s")
    for cache, depth in CASES:
        program, store = dense_program(model, cache, depth), WeightStore()
        dispatches = len(launches(Resources(program, store), 1, depth))
        weights = sum(buffer.nbytes for buffer in store.buffers) / 1e9
        cached = cache_bytes(program, depth) / 1e9
        print(
            f"{cache:<7}{depth:>6}{dispatches:>12}{weights:>12.2f}{cached:>10.2f}"
            f"{bandwidth / (weights + cached):>8.1f} tokens/s (an estimate)"
        )


@functools.cache
def operations_per_weight(library: Library, kernel: str) -> float:
    """A lane decodes one run for each of its outputs in one turn of the main loop."""
    run = 32 if BLOCKS[library.weight_type][0] > 1 else 16
    outputs = 4 if kernel == "matvec" else 2
    return float(emulator(".operations").in_main_loop(library.text(), kernel) / run / outputs)


def operations(model: str, bandwidth: float) -> None:
    """Each matmul is taken to last as long as its bytes or its operations, whichever is longer."""
    program, plain = dense_program(model), 0.0
    print("kernel  rows  operations for each weight  estimated ms  in plain steps")
    for name, on_matrices in (("scalar", frozenset[str]()), ("matrix", WEIGHT_TYPES)):
        for rows in (1, 4, 8, 16):
            weights = total = seconds = 0.0
            for launch in launches(Resources(program, WeightStore(), on_matrices), rows):
                if launch.kernel.startswith("matvec"):
                    sizes = launch.arguments
                    own = sizes["outputs"] * sizes["pieces"] * 16
                    work = own * launch.grid[0] * operations_per_weight(*launch[:2])
                    reading = sizes["outputs"] * sizes["row_bytes"] / bandwidth / 1e9
                    weights, total = weights + own, total + work
                    seconds += max(reading, work / OPERATIONS_PER_SECOND)
            plain = plain or seconds
            cost = f"{1e3 * seconds:>14.0f}{seconds / plain:>16.1f}"
            print(f"{name}{rows:>6}{total / weights:>28.1f}{cost}")
    print("\ncache   operations to stage each value")
    for cache in ("f16", "q8_0", "turbo4", "turbo3"):
        codec = installed().encoding(cache, 128, "metal")
        constants = (("HEAD_DIM", 128), ("TILES", 1))
        library = Library("attention.metal", constants, "", fragments.of_codecs(codec, codec))
        print(f"{cache:<8}{emulator('.operations').to_stage_a_value(library.text()):>30.1f}")


def greedy(model: str, steps: int) -> None:
    chat, replies = [{"role": "user", "content": "Why do bees dance?"}], []
    for backend in ("cpu", "metal"):
        began = time.perf_counter()
        with emulator().load(model, backend=backend, ctx_size=256, threads=1) as engine:
            reply = engine.generate(chat, max_tokens=steps, temperature=0)
        replies.append(reply.tokens)
        print(f"{backend:<6}{reply.tokens} {reply.text!r} in {time.perf_counter() - began:.0f} s")
    if replies[0] != replies[1]:
        sys.exit("The tokens differ.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=("count", "operations", "greedy"))
    parser.add_argument("model")
    parser.add_argument("--bandwidth", type=float, default=120, help="GB/s; an M4 has 120")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.task == "count":
        count(arguments.model, arguments.bandwidth)
    elif arguments.task == "operations":
        operations(arguments.model, arguments.bandwidth)
    else:
        greedy(arguments.model, arguments.steps)


if __name__ == "__main__":
    main()
