"""The bytes of a GGUF file's header."""

from collections.abc import Iterator
from pathlib import Path

from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.gguf_header import StringArray

from . import files
from .verdicts import may_refuse


def seeds() -> Iterator[bytes]:
    keys = {"a": "text", "b": ["x", "yz"], "c": [1, 2], "d": 0.5, "e": True}
    tensors = {"w": ["Q8_0", 2, 32], "n": ["F32", 3], "k": ["Q4_K", 1, 1, 256]}
    for more in ({}, {"general.alignment": 32}, {"split.count": 1, "split.no": 0}):
        yield files.gguf_parts(keys | more | {"tensors": tensors})[0] + bytes(288)


@may_refuse
def check(data: bytes) -> None:
    file = open_gguf(files.write(Path("model-00001-of-00002.gguf"), data), mmap=len(data) % 2 == 0)
    for weight in file.weights.values():
        assert weight.bytes().tobytes() == data[weight.offset :][: weight.nbytes]
        assert weight.offset + weight.nbytes <= len(data)
    for value in file.metadata.values():
        if isinstance(value, StringArray):
            assert len(list(value)) == len(value)
