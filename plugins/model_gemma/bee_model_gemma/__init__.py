"""Gemma 3 and Gemma 4."""

from bee_core import hookimpl
from bee_core.contracts.model import Architecture
from bee_core.contracts.vocabulary import TokenizerModel

from . import gemma3, gemma4
from .tokenizer import CharacterBpe

BEE_CONTRACT = 2


@hookimpl
def bee_architectures() -> list[Architecture]:
    return [
        Architecture("gemma3", gemma3.describe, markers=gemma3.MARKERS),
        Architecture("gemma4", gemma4.describe, markers=gemma4.MARKERS),
    ]


@hookimpl
def bee_tokenizers() -> list[TokenizerModel]:
    return [TokenizerModel("gemma4", CharacterBpe)]
