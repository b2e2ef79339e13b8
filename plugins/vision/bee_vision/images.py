"""Image files as people have them, turned into upright RGB of the size that a model wants."""

from __future__ import annotations

import io
import threading
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from bee_core import RequestError

from .family import EXACT_PIXELS, Family, Size

MOST_PIXELS = 64 << 20  # Decoded. A JPEG may have more, as it is decoded at a reduced size.
LONGEST_SIDE = 1 << 18  # Resizing takes memory by the side, however thin the image.
# Not all that Pillow knows: some of its readers start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = {b"ftyp" + brand for brand in (b"heic", b"heix", b"hevc", b"mif1", b"msf1")}

# One full-size image is in memory at a time, however many requests arrive.
_decoding = threading.Lock()


def read_image(data: bytes, family: Family) -> Image.Image:
    with _decoding, warnings.catch_warnings():
        # Pillow warns of faulty metadata, and of sizes that are checked here anyway.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            image, size = _decode(data, family)
        except (RequestError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise _too_large("more pixels than any camera gives") from None
        except UnidentifiedImageError:
            raise RequestError(
                f"The image is damaged, or is not a {', '.join(FORMATS)} or HEIC file. "
                "Save it again as one of those."
            ) from None
        except Exception as fault:  # Decoders report damage through many types.
            reason = " ".join(str(fault).split())[:80].rstrip(".") or type(fault).__name__
            raise RequestError(f"The image is damaged ({reason}). Save it again.") from None
        return resized(image, family.sizes(size), family.filter)


def resized(image: Image.Image, sizes: Sequence[Size], filter_name: str) -> Image.Image:
    for size in sizes:
        image = image.resize(size, Image.Resampling[filter_name])
    return image


def _decode(data: bytes, family: Family) -> tuple[Image.Image, Size]:
    """The upright image, perhaps reduced, and the size that it has in full."""
    image = _open(data)
    full = Size(*image.size)
    if full.width * full.height > EXACT_PIXELS:
        image.draft(None, family.sizes(full)[0])
    stored = image.size
    if image.width * image.height > MOST_PIXELS or max(stored) > LONGEST_SIDE:
        raise _too_large(f"{full.width} x {full.height} pixels")
    ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image), full if image.size == stored else Size(full.height, full.width)


def _open(data: bytes) -> Image.Image:
    if data[4:12] not in _HEIC_BRANDS:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise RequestError(
            "Reading HEIC needs the extra bee-vision[heic]. Run `pip install "
            "'./plugins/vision[heic]'` in Bee's checkout, or save the photo as a JPEG."
        ) from None
    register_heif_opener()
    return Image.open(io.BytesIO(data), formats=("HEIF", "AVIF"))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_bytes(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


def _as_bytes(grey: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255, which leaves a white page."""
    values = np.asarray(grey)
    if grey.mode.startswith("I;16"):
        return Image.fromarray((values >> 8).astype(np.uint8))
    # 32 bits have no agreed white, so the brightest pixel serves.
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0)
    levels *= 255 / (levels.max() or 1)
    return Image.fromarray(levels.clip(0, 255, out=levels).astype(np.uint8))


def _too_large(found: str) -> RequestError:
    return RequestError(
        f"The image is too large: it has {found}. Shrink it to {MOST_PIXELS >> 20} megapixels "
        f"and {LONGEST_SIDE} pixels a side."
    )
