"""Gemma 3 and Gemma 4."""

from bee_core import hookimpl
from bee_core.contracts.vocabulary import TokenizerModel

from .tokenizer import CharacterBpe

BEE_CONTRACT = 2


@hookimpl
def bee_tokenizers() -> list[TokenizerModel]:
    return [TokenizerModel("gemma4", CharacterBpe)]
