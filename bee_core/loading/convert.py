"""Convert a safetensors checkpoint to a GGUF, a few rows at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from .. import progress
from ..contracts.conversion import Conversion, Converter, Tensor
from ..contracts.errors import ConfigError, ModelError
from ..files import replacing, resolved
from ..plugins.registry import Registry
from .convert_pooling import read_pooling
from .convert_vocabulary import write_vocabulary
from .model_files import damaged, read_json
from .safetensors_file import open_safetensors
from .weight_types import CONVERSION_TYPES, WEIGHT_TYPES, WeightType

_CHUNK_VALUES = 1 << 20


class _Checkpoint:
    def __init__(self, folder: Path, registry: Registry) -> None:
        self.folder, self._registry = folder, registry
        self.config = self.json("config.json")

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    def damaged(self, fault: str) -> ModelError:
        return damaged(self.folder, fault)

    def write_vocabulary(self, writer: gguf.GGUFWriter, size: int) -> None:
        write_vocabulary(writer, self.folder, size, self._registry.pretokenizers.values())


def open_conversion(
    folder: Path, registry: Registry | None = None, converter: Converter | None = None
) -> Conversion:
    """Read the config alone, and refuse a model that nothing converts."""
    registry = registry or Registry.discover()
    checkpoint = _Checkpoint(folder, registry)
    inner = checkpoint.config.get("text_config")
    kind = str((inner if isinstance(inner, dict) else checkpoint.config).get("model_type"))
    converter = converter or registry.converters.get(kind)
    if converter is None:
        advice = registry.way_out(f"convert-{kind}", ()) or "Use a GGUF of the model."
        raise ModelError(
            f"{folder / 'config.json'}: Bee cannot convert a {kind!r:.40} model "
            f"(only {', '.join(registry.converters)}). {advice}"
        )
    return converter.open(checkpoint)


def convert(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    weight_type: str = "Q8_0",
    *,
    name: str | None = None,
    registry: Registry | None = None,
    converter: Converter | None = None,
    hollow: bool = False,
) -> None:
    """Write the checkpoint in `folder` to `output`, which changes only if all goes well.

    Without a `converter`, the registry's for the checkpoint's model_type is used. A `hollow` file
    has its header and its size, and zeros for weights.
    """
    folder, output, weight_type = Path(folder), Path(output), weight_type.upper()
    if weight_type not in CONVERSION_TYPES:
        raise ConfigError(f"Bee cannot write {weight_type}. Use {', '.join(CONVERSION_TYPES)}.")
    check_output(output)
    conversion = open_conversion(folder, registry, converter)
    tensors = conversion.tensors(open_safetensors(folder))
    own_head = any(tensor.name == "output.weight" for tensor in tensors)
    head = "output.weight" if own_head else "token_embd.weight"
    stored = [(each, _stored_type(each, weight_type, each.name == head)) for each in tensors]
    name = name or resolved(folder).name

    writer = gguf.GGUFWriter(None, conversion.architecture)
    writer.add_name(os.fsencode(name).decode(errors="replace"))
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if weight_type == "F32" else f"MOSTLY_{weight_type}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    conversion.write_keys(writer)
    if (pooling := read_pooling(folder)) is not None:
        writer.add_pooling_type(pooling)
    sizes = [kind.nbytes(tensor.shape) for tensor, kind in stored]
    for (tensor, kind), nbytes in zip(stored, sizes, strict=True):
        code = gguf.GGMLQuantizationType(kind.code)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), nbytes, code)
    if hollow:
        with replacing(output) as partial:
            _write(writer, partial, [], lambda nbytes: None)
            padded = sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)
            os.truncate(partial, partial.stat().st_size + padded)
        return
    label = f"Converting {name} to {weight_type}"
    with replacing(output) as partial, progress.bar(label, sum(sizes), in_bytes=True) as advance:
        _write(writer, partial, stored, advance)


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
    if tensor.exact or len(tensor.shape) == 1:
        return WEIGHT_TYPES["F32"]
    if tensor.shape[-1] % kind.block_values:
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
    for source in tensor.sources:
        if source.type not in ("F32", "F16", "BF16"):
            raise ModelError(
                f"The tensor {source.name} is {source.type}. Use the unquantised checkpoint."
            )
        rows, step = source.bytes(), max(1, _CHUNK_VALUES // source.columns)
        order = np.arange(source.rows) if tensor.rows is None else tensor.rows
        for start in range(0, len(order), step):
            values = _widen(rows[order[start : start + step]], source.type)
            values = tensor.change(values) if tensor.change else values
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
