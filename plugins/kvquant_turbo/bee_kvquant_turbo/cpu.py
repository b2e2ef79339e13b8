"""The turbo types on Bee's CPU backend. The kernels are in native/."""

from bee_core.builtin.cpu.codec_abi import PageKernels
from bee_core.contracts.codec import PageFormat

from . import _cpu
from .codebook import GAINS
from .format import TurboFormat


def load(page_format: PageFormat) -> dict[str, PageKernels]:
    assert isinstance(page_format, TurboFormat)
    book = page_format.codebook
    levels = book.levels.tolist()
    context = _cpu.context(book.bits, page_format.block, levels, book.deviation, GAINS)
    return _cpu.kernels(context, page_format.head_dim)
