"""Time each CUDA kernel of one pass, and give its share of the card's measured bandwidth.

    python benchmarks/cuda_kernels.py model.gguf --rows 1 --depth 32768 --keys turbo3

A kernel's launches in all layers run back to back as one graph, so each reads its own weights
and none finds them in the L2 cache. The cache's pages hold random bytes.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from bee_backend_cuda import CUDA, cards
from bee_backend_cuda.device import CudaDevice
from bee_backend_cuda.gpu import Gpu
from bee_backend_cuda.launches import Gemm, Launch, Work
from bee_backend_cuda.lowering.context import Resources
from bee_backend_cuda.varying import Resolved

from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.model import Model
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.testing.driver import installed, make_program

COPY_BYTES = 2**30


def seconds(gpu: Gpu, task: Callable[[], object], repeats: int = 8) -> float:
    times = []
    for _ in range(4):
        gpu.wait()
        began = time.perf_counter()
        for _ in range(repeats):
            task()
        gpu.wait()
        times.append((time.perf_counter() - began) / repeats)
    return statistics.median(times[1:])


def graph_seconds(gpu: Gpu, work: Sequence[Work], sizes: Resolved) -> float:
    tasks = [gpu.prepare(each) for each in work]
    if any(isinstance(each, Gemm) for each in work):  # CuPy's cuBLAS cannot be recorded.
        return seconds(gpu, lambda: [task(sizes) for task in tasks], 1)
    with contextlib.closing(gpu.record(tasks, sizes)) as graph:
        return seconds(gpu, graph)


def bandwidth(gpu: Gpu) -> float:
    """Of a copy, counting bytes read and written."""
    start = gpu.allocate(2 * COPY_BYTES)
    taken = seconds(gpu, lambda: gpu.copy(start + COPY_BYTES, start, COPY_BYTES))
    gpu.free(start)
    return 2 * COPY_BYTES / taken


def make_batch(rows: int, depth: int, prefill: bool) -> Batch:
    parents = None if prefill or rows == 1 else np.arange(-1, rows - 1, dtype=np.int32)
    pages = np.arange((depth + rows) // PAGE_TOKENS, dtype=np.int32)
    order = np.arange(rows, dtype=np.int32)
    return Batch(
        "prefill" if prefill else "decode",
        [Segment(0, depth, rows, parents, pages)],
        tokens=order + 1,
        coordinates=np.repeat(depth + order[:, None], 3, axis=1),
        wanted=order[-1:] if prefill else order,
    )


@contextlib.contextmanager
def loaded(device: CudaDevice, model: Model, context: int, **options: Any) -> Iterator[Any]:
    program = make_program(CUDA, model.graph, context=context, **options)
    limits = attrs.evolve(
        program.limits, wanted_rows=program.limits.slots * program.limits.draft_rows
    )
    with contextlib.closing(device.load(attrs.evolve(program, limits=limits))) as runner:
        for pages in (cache.pages_buffer for cache in runner.resources.caches):
            # Bytes under 56 make float16 values under 0.5.
            noise = np.random.default_rng(0).integers(0, 56, min(2**24, pages.nbytes), np.uint8)
            device.gpu.upload(pages.address, noise)
            for at in range(len(noise), pages.nbytes, len(noise)):
                nbytes = min(len(noise), pages.nbytes - at)
                device.gpu.copy(pages.address + at, pages.address, nbytes)
        yield runner


def describe_work(work: Work, sizes: Resolved, resources: Resources, depth: int) -> tuple[str, int]:
    """A name, and the bytes that must come from memory."""
    if isinstance(work, Gemm):
        return "cuBLAS", 0
    defines = dict(sizes.of(work.module).defines)
    if work.kernel == "attend":
        name, shape = f"attend, heads of {defines['HEAD_DIM']}", defines["HEAD_DIM"]
        group = next(group for group in resources.layout.groups if group.head_dim == shape)
        pages = min(depth, group.sliding or depth) // PAGE_TOKENS
        return name, pages * group.page_bytes // len(group.layers)
    if work.kernel == "row_ops":
        stages = (str(kind).lower() for key, kind in defines.items() if key.startswith("STAGE"))
        return ", ".join(kind for kind in stages if kind != "no_stage"), 0
    if work.kernel != "matmul":
        return work.kernel, 0
    *parts, _, x, _, _, _, (_, experts, *_), _ = work.arguments[0]
    parts = [part for part in parts if part[0]]
    kinds = "+".join(str(defines[key]) for key in ("FIRST", "SECOND") if key in defines)
    shape = f"{'+'.join(str(part[3]) for part in parts)} x {x.pitch}"
    if not experts:
        return f"matmul {kinds} {shape}", sum(matrix.nbytes for matrix in work.weights)
    routed = 1 + defines["GATED"]
    banks, shared = (
        sum(part[0].nbytes for part in some) for some in (parts[:routed], parts[routed:])
    )
    chosen = min(sizes.of(work.grid[0]) - bool(shared), experts)
    return f"experts {kinds} {shape}", banks * chosen // experts + shared


def kernels(runner: Any, batch: Batch, sizes: Resolved) -> dict[tuple[str, int], list[Work]]:
    """The launches of a batch by kind, without their lookahead, which would hide the memory."""
    groups = defaultdict(list)
    for work in runner.lowered[batch.graph, batch.role == "prefill"]:
        if isinstance(work, Launch) and work.idle:
            work = work._replace(grid=work.grid[:2])
        if isinstance(work, Gemm) or all(map(sizes.of, work.grid)):
            depth = batch.segments[0].start
            groups[describe_work(work, sizes, runner.resources, depth)].append(work)
    return groups


def report(gpu: Gpu, runner: Any, batch: Batch, most: float) -> None:
    runner.forward(batch)  # This puts its tables on the card.
    sizes, all_bytes = Resolved(runner.tables(batch).shape), 0
    for (name, nbytes), work in kernels(runner, batch, sizes).items():
        times = max(1, 32 // len(work))
        taken = graph_seconds(gpu, work * times, sizes) / times
        share = f"{nbytes * len(work) / taken / most:4.0%}" if nbytes else ""
        print(f"{name:46} {len(work):3} x {taken / len(work) * 1e6:7.1f} us {share}")
        all_bytes += nbytes * len(work)
    step = seconds(gpu, lambda: runner.forward(batch).result.top(1))
    rate = f"{len(batch.tokens) / step:.0f} tokens/s"
    print(f"whole pass: {step * 1e3:.3f} ms, {rate}, {all_bytes / step / most:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--keys", default="f16")
    parser.add_argument("--values", help="as --keys, unless given")
    parser.add_argument("--prefill", action="store_true")
    args = parser.parse_args()
    options = {"keys": args.keys, "values": args.values or args.keys}
    options["prefill_rows" if args.prefill else "draft_rows"] = args.rows
    context = args.depth + args.rows + PAGE_TOKENS
    model = describe(installed(), open_gguf(args.model), installed().settings(ctx_size=context))
    with (
        contextlib.closing(CudaDevice(Gpu(cards.choose(None)))) as device,
        loaded(device, model, context, **options) as runner,
    ):
        most = bandwidth(device.gpu)
        print(f"{device.description}: a copy moves {most / 1e12:.2f} TB/s")
        report(device.gpu, runner, make_batch(args.rows, args.depth, args.prefill), most)


if __name__ == "__main__":
    main()
