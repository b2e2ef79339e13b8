"""Image files as people have them, and files that must be refused."""

import struct
import sys
import types
import zlib

import numpy as np
import pytest
from bee_vision.family import Size
from bee_vision.images import FORMATS, read_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bee_core import RequestError

CORNERS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], np.uint8)
ORIENTATION = 0x0112


def quadrants(width=96, height=64):
    return Image.fromarray(CORNERS).resize((width, height), Image.Resampling.NEAREST)


def read(data, divisor=1):
    def sizes(size):
        return [Size(size.width // divisor, size.height // divisor)]

    return read_image(data, types.SimpleNamespace(sizes=sizes, filter="BICUBIC"))


def assert_corners(image, expected=CORNERS):
    assert image.mode == "RGB"
    rows, columns = ([side // 4, 3 * side // 4] for side in image.size[::-1])
    found = np.asarray(image)[np.ix_(rows, columns)].astype(int)
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=6)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((kind, "RGB") for kind in FORMATS), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("PNG", "P")],
)
def test_colours_survive(saved, kind, mode):
    assert_corners(read(saved(quadrants().convert(mode), kind)))


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [
        ("JPEG", "u1", 255),
        ("PNG", "u2", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "i4", 1 << 20),
        ("TIFF", "f4", 1),
    ],
)
def test_greys_of_any_depth(saved, kind, dtype, white):
    shades = np.array([[0, 0.25], [0.5, 1]])
    grey = Image.fromarray(np.kron(shades * white, np.ones((32, 32))).astype(dtype))
    assert_corners(read(saved(grey, kind)), 255 * shades[..., None])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("WEBP", "RGBA"), ("GIF", "RGBA")],
)
def test_black_on_transparent_black_is_on_white(saved, kind, mode):
    ink = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    ink.paste((0, 0, 0, 255), (0, 0, 32, 64))
    assert_corners(read(saved(ink.convert(mode), kind)), np.array([[0], [255]]))


def test_an_animation_gives_its_first_frame(saved):
    later = [Image.new("RGB", (96, 64))]
    assert_corners(read(saved(quadrants(), "GIF", save_all=True, append_images=later)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_photos_stand_upright(saved, kind, orientation, stored):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    image = read(saved(quadrants().transpose(Image.Transpose[stored]), kind, exif=exif))
    assert image.size == (96, 64)
    assert_corners(image)


def test_a_48_megapixel_photo_taken_sideways(saved):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    sensor = quadrants(2, 2).rotate(90).resize((8064, 6048), Image.Resampling.NEAREST)
    image = read(saved(sensor, "JPEG", exif=exif), divisor=9)
    assert image.size == (672, 896)
    assert_corners(image)


def test_heic(saved):
    pytest.importorskip("pillow_heif").register_heif_opener()
    assert_corners(read(saved(quadrants(), "HEIF", quality=95)))


def test_heic_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RequestError, match=r"HEIC.*vision\[heic\]"):
        read(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize("size", [(9000, 9000), (12000, 12000), (60000, 60000), (1 << 24, 1)])
def test_a_bomb_is_refused_from_its_header(saved, size, recwarn):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(RequestError, match=r"too large.*Shrink"):
        read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert not recwarn


@pytest.mark.parametrize("data", [b"", b"words", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_other_files_are_told_the_formats(data):
    with pytest.raises(RequestError, match="JPEG, PNG"):
        read(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_half_a_file_is_refused(saved, noise, kind):
    data = saved(read(noise(64, 64)), kind)
    with pytest.raises(RequestError, match="damaged"):
        read(data[: len(data) // 2])


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 999), st.binary(max_size=4))
def test_any_damage_gives_an_image_or_one_line(saved, kind, place, junk):
    data = saved(quadrants(16, 16), kind)
    place %= len(data)
    try:
        assert read(data[:place] + junk + data[place + 1 :]).mode == "RGB"
    except RequestError as error:
        assert "\n" not in str(error)
