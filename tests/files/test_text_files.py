import io
import logging
import random
import sys

import pytest

from bee_core import RequestError
from bee_core.files import read_text


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "prompt.txt").write_bytes(data)
        return read_text(tmp_path / "prompt.txt")

    return read


@pytest.mark.parametrize("text", ["Hi\n", "Привет, мир\n", "一二三\n", "naïve 😀\n\n\tcode\n", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_way_of_saving_gives_the_same_text(read, text, encoding):
    for mark in ("", "\ufeff"):
        for ending in ("\n", "\r\n", "\r"):
            assert read((mark + text.replace("\n", ending)).encode(encoding)) == text


@pytest.mark.parametrize("text", ["some text with\0\0 a hole in it", "a-log-line\0\n"])
def test_a_stray_nul_is_not_taken_for_utf_16(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_and_odd_texts_are_not_misread(read, encoding):
    chance = random.Random(0)
    for _ in range(100):
        text = "".join(chance.choices("ae \n£€é«»—😀一Ж±\x1b", k=chance.randint(1, 12)))
        assert read(text.encode(encoding)) == text


def test_windows_1252_is_read_and_announced(read, caplog):
    with caplog.at_level(logging.WARNING, "bee"):
        assert read("“Größe”: 5 €".encode("cp1252")) == "“Größe”: 5 €"
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(
    "data",
    [
        bytes(64),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        random.Random(0).randbytes(4096),
        "one\nПривет".encode("cp1251"),
        "é\n\n".encode() + b"\xe9",
        "cut".encode("utf-16")[:-1],
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(read, data):
    with pytest.raises(RequestError, match=r"prompt.txt.*binary.*Save it as UTF-8"):
        read(data)


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path / "absent.txt", tmp_path):
        with pytest.raises(RequestError, match=path.name):
            read_text(path)


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    assert read_text("-") == "é\n"
