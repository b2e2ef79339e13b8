"""The two tokenizer models that most files use, and the ways in which they cut words."""

from ..contracts.vocabulary import Pretokenizer, TokenizerModel
from ..hookspecs import hookimpl
from ..text.byte_level import ByteLevel
from ..text.pretokenizers import PRETOKENIZERS
from ..text.sentence_piece import SentencePiece


@hookimpl
def bee_tokenizers() -> list[TokenizerModel]:
    return [
        TokenizerModel("gpt2", ByteLevel),
        TokenizerModel("llama", SentencePiece, default_bos=1, default_eos=2),
    ]


@hookimpl
def bee_pretokenizers() -> list[Pretokenizer]:
    return list(PRETOKENIZERS.values())
