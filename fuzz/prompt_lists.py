"""Text files in any encoding, read as lists of prompts."""

from collections.abc import Iterator
from pathlib import Path

from bee_core.files import read_prompts

from . import files
from .verdicts import may_refuse


def seeds() -> Iterator[bytes]:
    for text in ("Café?\r\nTwo\r\n", '{"turns": ["a"], "category": "b"}\n{"prompt": "é"}\n'):
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
            yield text.encode(encoding)
    yield b'[{"prompt": "a"}, "b"]'


@may_refuse
def check(data: bytes) -> None:
    prompts = read_prompts(files.write(Path("prompts.txt"), data))
    assert prompts
    for prompt in prompts:
        assert prompt.text.strip()
        prompt.category.encode()  # It is printed.
