"""A codec's NumPy reference, on its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from ...contracts.arrays import Floats
from ...contracts.codec import PAGE_TOKENS, SINK_TOKENS, Codec, PageFormat
from ...contracts.errors import ConfigError
from ..reference_ops import HALF_MAX, floats, to_half
from .subject import normal
from .tolerances import HALF, expect, expect_finite, rms

HEAD_SIZES = (64, 128, 256)


def worst_error(page_format: PageFormat) -> float:
    """The most that a format of its size may lose of a Gaussian page.

    No code of b bits a value beats 2**-b. A plain uniform one stays within eight times that,
    counting its scales among its bits. Zeros lose 1 and noise loses more.
    """
    bits = 8 * page_format.nbytes / (PAGE_TOKENS * page_format.head_dim)
    return min(0.8, max(8 * 2.0**-bits, HALF))


def _page(head_dim: int) -> Floats:
    return to_half(normal(np.random.default_rng(head_dim), PAGE_TOKENS, head_dim))


def _round_trip(page_format: PageFormat, values: Floats, skip: int = 0) -> Floats:
    given = values.copy()
    page = page_format.encode(given, skip)
    expect(np.array_equal(given, values), "encode changes the values that it is given")
    fits = page.dtype == np.uint8 and page.shape == (page_format.nbytes,)
    expect(fits, f"a page is {page.dtype}{page.shape}, not {page_format.nbytes} bytes")
    decoded = page_format.decode(page.copy())
    fits = decoded.dtype == np.float32 and decoded.shape == values.shape
    expect(fits, f"a page decodes to {decoded.dtype}{decoded.shape}, not float32{values.shape}")
    expect_finite(decoded, "the decoded page")
    return decoded


def _formats(codec: Codec) -> list[PageFormat]:
    """The formats for those of the usual head sizes that the codec accepts."""
    formats = []
    for head_dim in HEAD_SIZES:
        with contextlib.suppress(ConfigError):
            formats.append(codec.format(head_dim))
    expect(formats, f"it refuses all of the head sizes {HEAD_SIZES}")
    return formats


def _expect_faithful(page_format: PageFormat, scale: float = 1.0) -> None:
    values = to_half(_page(page_format.head_dim) * np.float32(scale))
    error = rms(_round_trip(page_format, values) - values, None) / scale
    most = worst_error(page_format)
    expect(
        error <= most,
        f"a round trip at head size {page_format.head_dim} and scale {scale} loses {error:.3g} of "
        f"the signal, where {page_format.nbytes} bytes should lose at most {most:.3g}",
    )


def round_trip(codec: Codec) -> None:
    formats = _formats(codec)
    for page_format in formats:
        _expect_faithful(page_format)
    for scale in (0.02, 300.0):
        _expect_faithful(formats[0], scale)


def pages_stand_alone(codec: Codec) -> None:
    """The same values give the same bytes, and the bytes alone give the values."""
    page_format = _formats(codec)[0]
    values = _page(page_format.head_dim)
    page = page_format.encode(values, 0)
    decoded = page_format.decode(page).copy()
    page_format.encode(-values, 0)
    expect(np.array_equal(page_format.decode(page), decoded), "decode depends on a later encode")
    expect(np.array_equal(page_format.encode(values, 0), page), "encode is not repeatable")


def skip(codec: Codec) -> None:
    page_format = _formats(codec)[0]
    values = _page(page_format.head_dim)
    plain = _round_trip(page_format, values, SINK_TOKENS)[SINK_TOKENS:]
    for sinks in (2.0, 5000.0):
        values[:SINK_TOKENS] = sinks
        swayed = _round_trip(page_format, values, SINK_TOKENS)[SINK_TOKENS:]
        expect(np.array_equal(swayed, plain), "the skipped tokens sway the others")


def extreme_values(codec: Codec) -> None:
    page_format = _formats(codec)[0]
    values = _page(page_format.head_dim)
    zeros = _round_trip(page_format, np.zeros_like(values))
    expect(np.abs(zeros).max() < 1e-4, "a page of zeros does not decode to zeros")
    for page in (np.sign(values) * HALF_MAX, np.full_like(values, HALF_MAX), values * 2.0**-24):
        _round_trip(page_format, to_half(floats(page)))

    usual = rms(_round_trip(page_format, values) - values, None)
    values[5], values[6], values[7, 3] = 0, np.sign(values[6]) * HALF_MAX, -HALF_MAX
    others = rms((_round_trip(page_format, values) - values)[8:], None)
    expect(
        others <= 1.25 * usual, f"huge tokens raise others' error from {usual:.3g} to {others:.3g}"
    )


def head_sizes(codec: Codec) -> None:
    """Any head size either works or is refused with a ConfigError that names it."""
    for head_dim in (*HEAD_SIZES, 8, 32, 72, 80, 96, 192):
        try:
            page_format = codec.format(head_dim)
        except ConfigError as refusal:
            named = codec.name in str(refusal) and str(head_dim) in str(refusal)
            expect(named, f"the refusal does not name {codec.name} and {head_dim}: {refusal}")
            continue
        expect(page_format.head_dim == head_dim, f"asked for {head_dim}, got another head size")
        expect(page_format.nbytes % 16 == 0, f"{page_format.nbytes} bytes is no multiple of 16")
        if basis := page_format.basis:
            expect(head_dim % basis.size == 0, f"a basis of {basis.size} on heads of {head_dim}")
            product = basis.matrix() @ basis.matrix().T
            expect(np.allclose(product, np.eye(basis.size), atol=1e-5), "a skewed basis")
        if head_dim not in HEAD_SIZES:
            _expect_faithful(page_format)


def checks() -> Iterator[tuple[str, Callable[[Codec], None]]]:
    for check in (round_trip, pages_stand_alone, skip, extreme_values, head_sizes):
        yield check.__name__.replace("_", "-"), check
