"""Families that differ from Llama in a few lines each."""

from bee_core import hookimpl
from bee_core.contracts.conversion import Checkpoint, Conversion, Converter
from bee_core.contracts.model import Architecture

from . import glm4moe, granite, mistral3, phi3, smollm3

BEE_CONTRACT = 2


def _convert_smollm3(checkpoint: Checkpoint) -> Conversion:
    from .convert import SmolLM3  # Late: `gguf` is slow to import.

    return SmolLM3(checkpoint)


@hookimpl
def bee_architectures() -> list[Architecture]:
    return [
        Architecture("glm4moe", glm4moe.describe, markers=glm4moe.MARKERS),
        Architecture("granite", granite.describe),
        Architecture("mistral3", mistral3.describe),
        Architecture("phi3", phi3.describe, markers=phi3.MARKERS),
        Architecture("smollm3", smollm3.describe),
    ]


@hookimpl
def bee_converters() -> list[Converter]:
    return [Converter("smollm3", _convert_smollm3)]
