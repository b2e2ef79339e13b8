"""Gemma 4's tokenizer against the tokenizers library."""

import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from bee_core import ModelError
from bee_core.contracts.weights import ModelFile
from bee_core.plugins.registry import Registry
from bee_core.text.tokenizer import Tokenizer

FRAGMENTS = [*"abc  \n", "é", "中", "🐝", "<0x41>", "▁"]
MERGES = ["▁ a", "a b", "\n \n", "▁ ▁", "▁a b", "é 中", "\n\n \n", "b c", "▁▁ ▁"]
TOKENS = ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"abc▁\né中"]
TOKENS += [merge.replace(" ", "") for merge in MERGES]


def vocabulary(**changes):
    kinds = np.array([3, *[6] * 256, *[1] * (len(TOKENS) - 257)])
    keys = {"model": "gemma4", "tokens": TOKENS, "token_type": kinds, "merges": MERGES}
    keys |= {"bos_token_id": 0, **changes}
    return ModelFile(Path("gemma.gguf"), {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})


def test_the_tokenizer_equals_the_tokenizers_library():
    pairs = [tuple(merge.split(" ")) for merge in MERGES]
    model = tokenizers.models.BPE({t: n for n, t in enumerate(TOKENS)}, pairs, byte_fallback=True)
    library = tokenizers.Tokenizer(model)
    library.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    ours, library, rng = Tokenizer(vocabulary()), library.compile(), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(20)))
        assert ours.encode(text) == [0, *library.encode(text).ids], text
        assert ours.decode(ours.encode(text)) == text.replace("▁", " ")


def test_a_file_without_merges_is_refused():
    with pytest.raises(ModelError, match="merges"):
        Tokenizer(vocabulary(merges=None))


def test_without_the_plugin_its_package_is_named():
    with pytest.raises(ModelError, match="bee-model-gemma"):
        Tokenizer(vocabulary(), Registry.discover(installed=False))
