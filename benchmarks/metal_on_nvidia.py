"""The Metal backend's kernels on an NVIDIA card, against the CUDA backend, at a long context.

python benchmarks/synth_gguf.py qwen3-8b model.gguf
python benchmarks/metal_on_nvidia.py model.gguf

It compares logits, and shows nothing of Apple's compiler or of a Mac's speed.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import cast

import numpy as np
from metal import emulator

from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import Backend, PageAccess
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.testing.conformance.tolerances import MODEL, row_errors
from bee_core.testing.driver import Driver, Feed, drive, installed

CHUNK = 512  # Tokens in a pass of prefill.
STEPS = 16  # Tokens decoded after the prompt.


class Case:
    """A model, and random tokens that fill its context.

    The cache is f16, because two backends may encode a lossy one differently.
    """

    def __init__(self, path: str, context: int) -> None:
        settings = installed().settings(ctx_size=context)
        self._graph = describe(installed(), open_gguf(path), settings).graph
        self._context = context
        assert self._graph.result
        tokens = np.random.default_rng(0).integers(self._graph.result.width, size=context)
        self.prompt, self.reply = np.split(tokens.astype(np.int32), [context - STEPS])

    def drive(self, backend: Backend) -> AbstractContextManager[Driver]:
        return drive(backend, self._graph, context=self._context, prefill_rows=CHUNK)


def prefill(driver: Driver, prompt: Ints) -> Floats:
    """The logits of each chunk's last token."""
    chunks = np.split(prompt, range(CHUNK, len(prompt), CHUNK))
    passes = (driver.run(Feed(each), role="prefill", wanted=[len(each) - 1]) for each in chunks)
    return np.concatenate([each.result for each in passes])


def on_cuda(case: Case) -> tuple[Floats, Floats]:
    """The logits of prefill and of decoding."""
    with case.drive(installed().backends["cuda"]) as driver:
        prefilled, decoded = prefill(driver, case.prompt), driver.decode(case.reply)
        # An error means little unless the logits depend on distant tokens by more than that.
        driver.reset()
        half = len(case.prompt) // 2
        prefill(driver, np.concatenate([case.prompt[:half] // 2, case.prompt[half:]]))
        errors = row_errors(driver.decode(case.reply), decoded, "another prompt")
    print(f"Other tokens in the prompt's first half move CUDA's logits by {errors.mean():.4f}.")
    return prefilled, decoded


def compare(what: str, got: Floats, wanted: Floats, tolerance: float) -> bool:
    errors = row_errors(got, wanted, what)
    agreeing = f"{np.sum(got.argmax(axis=1) == wanted.argmax(axis=1))}/{len(got)}"
    passed = bool(errors.max() <= tolerance)
    figures = f"{errors.mean():>12.4f}{errors.max():>13.4f}{tolerance:>11}{agreeing:>16}"
    print(f"{what:<36}{figures}{'' if passed else '  FAILED'}", flush=True)
    return passed


def comparisons(case: Case) -> Iterator[bool]:
    prefilled, decoded = on_cuda(case)
    print(f"{'':<36}  mean error  worst error  tolerance  same top token")
    with (
        case.drive(emulator().on_nvidia("scalar")) as scalar,
        case.drive(emulator().on_nvidia("matrix")) as matrix,
    ):
        yield compare("prefill against CUDA", prefill(scalar, case.prompt), prefilled, MODEL)
        # Prefill is the same with either kernel, so its cache is copied rather than made again.
        checkpoint = scalar.save()
        matrix.restore(checkpoint)
        source, target = cast(PageAccess, scalar.runner), cast(PageAccess, matrix.runner)
        for page in checkpoint.sequence.pages:
            target.write_page(page, source.read_page(page))
        for name, driver in (("scalar", scalar), ("matrix", matrix)):
            verified, plain = driver.draft(case.reply), driver.decode(case.reply)
            yield compare(f"{name}: decoding against CUDA", plain, decoded, MODEL)
            yield compare(f"{name}: verifying against decoding", verified, plain, 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=16384)
    arguments = parser.parse_args()
    if reason := emulator(".nvidia_gpu").missing():
        sys.exit(f"This {reason}")
    passed = list(comparisons(Case(arguments.model, arguments.context)))
    if not all(passed):
        sys.exit("The logits differ.")


if __name__ == "__main__":
    main()
