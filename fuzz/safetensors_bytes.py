"""The header of a safetensors file, and a sharded checkpoint's index."""

from collections.abc import Iterator
from pathlib import Path

from bee_core.loading.safetensors_file import INDEX_NAME, open_safetensors

from . import documents, files
from .verdicts import may_refuse

HEADER, DATA = files.safetensors_parts({"a": ["BF16", 2, 4], "b": ["F32", 3], "c": ["I64"]})
SHARD = "shard.safetensors"

mutate = documents.mutator(["__metadata__", "F16", "F8_E4M3", SHARD], raw_share=0.3)


def seeds() -> Iterator[bytes]:
    yield HEADER
    yield documents.encode({"weight_map": dict.fromkeys("abc", SHARD)})


@may_refuse
def check(data: bytes) -> None:
    folder = Path("checkpoint")
    is_index = b"weight_map" in data
    shard = files.write_safetensors(folder / SHARD, HEADER if is_index else data, DATA)
    files.write(folder / INDEX_NAME, data)
    for weight in open_safetensors(folder if is_index else shard).values():
        assert weight.bytes().size == weight.nbytes
