"""The checkpoints that core converts. Their code is imported late, because `gguf` is slow to."""

import functools
import pkgutil

from ..contracts.conversion import Checkpoint, Conversion, Converter
from ..hookspecs import hookimpl

_CLASSES = {
    "llama": "convert_model:DecoderConversion",
    "mistral": "convert_model:DecoderConversion",
    "qwen2": "convert_qwen:Qwen2",
    "qwen3": "convert_qwen:Qwen3",
    "qwen3_5_text": "convert_qwen:Qwen35",
    "qwen3_5_moe_text": "convert_qwen:Qwen35Moe",
}


def _open(where: str, checkpoint: Checkpoint) -> Conversion:
    conversion: Conversion = pkgutil.resolve_name(f"bee_core.loading.{where}")(checkpoint)
    return conversion


@hookimpl
def bee_converters() -> list[Converter]:
    return [Converter(kind, functools.partial(_open, where)) for kind, where in _CLASSES.items()]
