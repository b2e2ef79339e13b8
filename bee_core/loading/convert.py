"""Convert a safetensors checkpoint to a GGUF, a few rows at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

from .. import progress
from ..contracts.errors import ConfigError, ModelError
from ..files import replacing, resolved
from .convert_model import Config, Tensor
from .convert_vocabulary import write_vocabulary
from .safetensors_file import open_safetensors
from .weight_types import CONVERSION_TYPES, WEIGHT_TYPES, WeightType

_CHUNK_VALUES = 1 << 20


def convert(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    weight_type: str = "Q8_0",
    *,
    name: str | None = None,
) -> None:
    """Write the checkpoint in `folder` to `output`, which changes only if all goes well."""
    folder, output, weight_type = Path(folder), Path(output), weight_type.upper()
    if weight_type not in CONVERSION_TYPES:
        raise ConfigError(f"Bee cannot write {weight_type}. Use {', '.join(CONVERSION_TYPES)}.")
    check_output(output)
    config = Config(folder)
    tensors = config.tensors(open_safetensors(folder))
    head = "token_embd.weight" if config.tied else "output.weight"
    kinds = [_stored_type(tensor, weight_type, tensor.name == head) for tensor in tensors]
    name = name or resolved(folder).name

    writer = gguf.GGUFWriter(None, config.architecture)
    writer.add_name(os.fsencode(name).decode(errors="replace"))
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if weight_type == "F32" else f"MOSTLY_{weight_type}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    config.write_keys(writer)
    write_vocabulary(writer, folder, config.vocabulary_size)
    stored = list(zip(tensors, kinds, strict=True))
    write_gguf(writer, output, stored, f"Converting {name} to {weight_type}")


def write_gguf(
    writer: gguf.GGUFWriter, output: Path, tensors: list[tuple[Tensor, WeightType]], label: str
) -> None:
    """Write the writer's keys, then each tensor in its type, under a progress bar."""
    sizes = [kind.nbytes(tensor.source.shape) for tensor, kind in tensors]
    for (tensor, kind), nbytes in zip(tensors, sizes, strict=True):
        code = gguf.GGMLQuantizationType(kind.code)
        writer.add_tensor_info(tensor.name, tensor.source.shape, np.dtype("f4"), nbytes, code)
    with replacing(output) as partial, progress.bar(label, sum(sizes), in_bytes=True) as advance:
        _write(writer, partial, tensors, advance)


def check_output(output: Path) -> None:
    """Refuse to replace anything but a GGUF, such as one of the checkpoint's own files."""
    try:
        if not output.exists():
            return
        if output.is_file():
            with output.open("rb") as file:
                if file.read(4) in (b"GGUF", b""):
                    return
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}.") from None
    raise ConfigError(f"{output} exists and is not a GGUF file. Choose another name with -o.")


def _stored_type(tensor: Tensor, requested: str, is_head: bool) -> WeightType:
    kind = WEIGHT_TYPES[requested]
    if len(tensor.source.shape) == 1:
        return WEIGHT_TYPES["F32"]
    if tensor.source.columns % kind.block_values:
        return WEIGHT_TYPES["F16"]
    # The head's errors reach the logits undamped, so it keeps 8 bits.
    return WEIGHT_TYPES["Q8_0"] if is_head and kind.block_values > 1 else kind


def _write(
    writer: gguf.GGUFWriter,
    path: Path,
    tensors: list[tuple[Tensor, WeightType]],
    advance: Callable[[float], None],
) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer takes whole tensors, and the largest would be gigabytes as float32.
    with path.open("ab") as file:
        for tensor, kind in tensors:
            writer.write_padding(file, file.tell())
            for chunk in _encoded_chunks(tensor, kind):
                advance(file.write(chunk.data))
        writer.write_padding(file, file.tell())


def _encoded_chunks(tensor: Tensor, kind: WeightType) -> Iterator[np.ndarray]:
    source, order = tensor.source, tensor.row_order
    length = source.shape[0]
    rows = source.bytes().reshape(length, -1)
    step = max(1, _CHUNK_VALUES // source.columns) if source.rows > 1 else length
    for start in range(0, length, step):
        part = slice(start, start + step)
        values = _widen(rows[part if order is None else order[part]], source.type)
        _check_range(values, source.name, kind)
        source.evict()
        yield np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType(kind.code)))


def _widen(rows: np.ndarray, source_type: str) -> np.ndarray:
    if source_type == "BF16":
        return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return rows.view(np.float16 if source_type == "F16" else np.float32).astype(np.float32)


def _check_range(values: np.ndarray, name: str, kind: WeightType) -> None:
    largest = float(np.abs(values).max())
    if not np.isfinite(largest):
        raise ModelError(f"The tensor {name} holds NaN or infinity. Download the model again.")
    if largest > float(np.finfo(np.float16).max) and kind.name not in ("F32", "BF16"):
        raise ModelError(
            f"The tensor {name} holds {largest:.3g}, too large for {kind.name}. Convert to bf16."
        )
