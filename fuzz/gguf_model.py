"""A well-formed GGUF file whose keys, tensors, vocabulary or template make no sense."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

from bee_core.loading.weight_types import WEIGHT_TYPES
from bee_core.testing.tiny_models import ARCHITECTURES, tiny_file

from . import documents, files
from .verdicts import chat, may_refuse

# Keys that the seeds lack, after the architecture's name or the tokenizer's.
MODEL_KEYS = """attention.scale attention.causal attention.sliding_window nextn_predict_layers
    rope.dimension_count rope.dimension_sections rope.scale_linear rope.scaling.type
    rope.scaling.factor rope.scaling.original_context_length rope.scaling.attn_factor
    rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow"""
TOKENIZER_KEYS = "scores add_space_prefix add_eos_token eot_token_id unknown_token_id"
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64}


def seeds() -> Iterator[bytes]:
    for name in ARCHITECTURES:
        yield documents.encode(files.description(tiny_file(name, layers=2, **files.TINY)))
    other = {f"llama.rope.scaling.{key}": value for key, value in YARN.items()}
    other |= {"tokenizer.ggml.model": "llama"}
    yield documents.encode(files.description(tiny_file(layers=1, metadata=other, **files.TINY)))


def mutate(data: bytes, random: Random, raw: documents.RawMutator) -> bytes:
    name = next((name for name in ARCHITECTURES if f'"{name}.'.encode() in data), "")
    words = [f"{name}.{key}" for key in MODEL_KEYS.split()]
    words += [f"tokenizer.ggml.{key}" for key in TOKENIZER_KEYS.split()]
    words += ["yarn", "linear", "llama-bpe", *random.sample(list(WEIGHT_TYPES), 6)]
    return documents.mutator(words)(data, random, raw)


@may_refuse
def check(data: bytes) -> None:
    chat(model=files.write_gguf(Path("model.gguf"), documents.decode(data)))
