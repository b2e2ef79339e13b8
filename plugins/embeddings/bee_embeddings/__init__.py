"""Embeddings and reranking: BERT-type encoders, and language models used as embedders."""

from collections.abc import Callable
from functools import partial

from bee_core import hookimpl
from bee_core.contracts.conversion import Checkpoint, Conversion, Converter
from bee_core.contracts.embedding import EmbedderType
from bee_core.contracts.model import Model
from bee_core.contracts.options import Option, Settings, choice, integer, switch
from bee_core.contracts.vocabulary import TokenizerModel
from bee_core.contracts.weights import ModelFile

from . import bert, decoders, vocabularies
from .pooling import POOLINGS, chosen_pooling

BEE_CONTRACT = 2

# fmt: off
_embeddings = partial(Option, group="embeddings")
OPTIONS = (
    _embeddings(("--embeddings", "--embedding"), switch, False,
                "use a language model as an embedder; an embedder's file needs no flag"),
    _embeddings(("--reranking", "--rerank"), switch, False, "the same as --pooling rank"),
    _embeddings(("--pooling",), choice(*POOLINGS), None,
                f"{', '.join(POOLINGS)}; by default the file's"),
    _embeddings(("--embd-normalize",), integer(-1, 64), 2,
                "the server's vectors have this p-norm of 1; 0 scales to int16, -1 not at all"),
)
# fmt: on


def _describe(
    file: ModelFile, settings: Settings, describe_decoder: Callable[[ModelFile], Model]
) -> Model | None:
    if file.architecture in bert.ARCHITECTURES:
        return bert.describe(file, chosen_pooling(file, settings) or "mean")
    if pooling := chosen_pooling(file, settings) or ("none" if settings["embeddings"] else ""):
        return decoders.describe(file, pooling, describe_decoder)
    return None


def _convert(checkpoint: Checkpoint) -> Conversion:
    from .convert import BertConversion  # Late: gguf is slow to import.

    return BertConversion(checkpoint)


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return OPTIONS


@hookimpl
def bee_embedders() -> list[EmbedderType]:
    return [EmbedderType("embeddings", _describe)]


@hookimpl
def bee_tokenizers() -> list[TokenizerModel]:
    return [
        TokenizerModel("bert", vocabularies.WordPiece, default_bos=101, default_eos=102),
        TokenizerModel("t5", vocabularies.Unigram, default_bos=0, default_eos=2),
    ]


@hookimpl
def bee_converters() -> list[Converter]:
    return [Converter(name, _convert) for name in ("bert", "xlm-roberta")]
