"""Fragments for the Metal backend. TCQ has none, so negotiation refuses it there."""

from collections.abc import Iterable
from importlib.resources import files

from bee_core.contracts.codec import CodecKernels, PageFormat

from ..codebook import GAINS
from ..format import TurboFormat


def kernels() -> list[CodecKernels]:
    return [CodecKernels(name, "metal", _fragment) for name in ("turbo2", "turbo3", "turbo4")]


def _fragment(page_format: PageFormat) -> str:
    assert isinstance(page_format, TurboFormat)
    codebook, block = page_format.codebook, page_format.block
    return "\n".join(
        [
            f"enum {{ BITS = {codebook.bits}, BLOCK = {block}, TRIES = {len(GAINS)} }};",
            _array("LEVELS", codebook.levels),
            _array("GAINS", (gain * codebook.deviation for gain in GAINS)),
            (files(__package__) / "turbo.metal").read_text(),
        ]
    )


def _array(name: str, values: Iterable[float]) -> str:
    return f"constant float {name}[] = {{{', '.join(f'{value:.6f}f' for value in values)}}};"
