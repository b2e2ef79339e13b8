"""The turbo types on CUDA: source that the backend splices into its attention and sealing."""

from importlib.resources import files

from bee_core.contracts.codec import CodecKernels, PageFormat

from .. import trellis
from ..codebook import GAINS
from ..format import TurboFormat

NAMES = ("turbo2", "turbo3", "turbo4", "turbo2_tcq", "turbo3_tcq")


def fragment(page: PageFormat) -> str:
    assert isinstance(page, TurboFormat)
    book = page.codebook
    given = [
        f"constexpr int BITS = {book.bits}, BLOCK = {page.block};",
        f"constexpr bool TRELLIS = {int(book.has_trellis)};",
        f"constexpr u32 HIGH_TAPS = {trellis.HIGH_TAPS}, LOW_TAPS = {trellis.LOW_TAPS};",
        f"constexpr float DEVIATION = {book.deviation};",
        f"__device__ constexpr int LEVELS[] = {{{', '.join(str(int(x)) for x in book.levels)}}};",
        f"__device__ constexpr float GAINS[] = {{{', '.join(map(str, GAINS))}}};",
    ]
    sources = [(files(__name__) / name).read_text() for name in ("trellis.cuh", "turbo.cuh")]
    return "\n".join(given + sources)


def kernels() -> list[CodecKernels]:
    return [CodecKernels(name, "cuda", fragment) for name in NAMES]
