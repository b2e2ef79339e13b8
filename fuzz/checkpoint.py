"""A checkpoint's config, tokenizer and tensors, through `bee convert`."""

from collections.abc import Iterator
from pathlib import Path

from bee_core.loading.convert import convert
from bee_core.loading.gguf_file import open_gguf

from . import documents, files
from .drafters import CONFIG, CONFIG_WORDS, LAYER
from .verdicts import may_refuse

PARTS = ("tokenizer", "tokenizer_config", "generation_config")
WORDS = """text_config llama mistral qwen2 attention_factor low_freq_factor high_freq_factor
    byte_fallback normalizer post_processor bos_token bos_token_id add_bos_token unk_token"""

mutate = documents.mutator([*WORDS.split(), *CONFIG_WORDS])


def seeds() -> Iterator[bytes]:
    shapes = {f"layers.0.{name}": shape for (_, name), shape in LAYER.items()}
    shapes |= {"embed_tokens": [8, 32], "norm": [32]}
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    checkpoint = CONFIG | {
        "vocab_size": 8,
        "tie_word_embeddings": True,
        "tensors": {f"model.{name}.weight": ["BF16", *shape] for name, shape in shapes.items()},
        "tokenizer_config": {"eos_token": "<|end|>", "chat_template": "{{ messages }}"},
        "generation_config": {"eos_token_id": [3, 2]},
    }
    tokenizer = {
        "model": model,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [{"id": 3, "content": "<|end|>", "special": True}],
    }
    yarn = {"rope_type": "yarn", "factor": 2.0}
    yield documents.encode(checkpoint | {"tokenizer": tokenizer, "rope_scaling": yarn})
    tokenizer["model"] = model | {"byte_fallback": True}
    llama3 = {"rope_type": "llama3"}
    yield documents.encode(checkpoint | {"tokenizer": tokenizer, "rope_scaling": llama3})


@may_refuse
def check(data: bytes) -> None:
    folder, config = Path("checkpoint"), documents.decode(data)
    with files.writing():
        parts = files.safetensors_parts(config["tensors"])
    files.write_safetensors(folder / "model.safetensors", *parts)
    files.write(folder / "config.json", data)
    for name in PARTS:
        files.write(folder / f"{name}.json", documents.encode(config.get(name, {})))
    convert(folder, "converted.gguf")
    open_gguf("converted.gguf")
