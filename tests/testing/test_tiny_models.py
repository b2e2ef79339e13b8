"""Tiny models and random weights."""

import numpy as np
import pytest

from bee_core.loading.gguf_file import open_gguf
from bee_core.testing.driver import drive
from bee_core.testing.random_weights import WEIGHT_TYPES, decoded, random_weight
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import ARCHITECTURES, describe, tiny_model, write_tiny_model
from bee_core.text.tokenizer import Tokenizer


def logits(model, tokens):
    with drive(REFERENCE, model.graph) as driver:
        return driver.prefill(tokens)


@pytest.mark.parametrize("weight_type", ["F16", "Q4_K"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_written_model_is_seeded_and_lively(tmp_path, name, weight_type):
    path = write_tiny_model(tmp_path / "tiny.gguf", name, weight_type=weight_type, seed=3)
    model, tokens = describe(open_gguf(path)), list(range(40, 56))
    first = logits(model, tokens)
    assert (first == logits(tiny_model(name, weight_type=weight_type, seed=3), tokens)).all()
    assert 2 < first.std() < 3
    assert np.abs(logits(model, [41, 40, *tokens[2:]])[-1] - first[-1]).max() > 0.05


def test_the_vocabulary_has_bytes_and_markers(tmp_path):
    tokenizer = Tokenizer(open_gguf(write_tiny_model(tmp_path / "tiny.gguf")))
    assert tokenizer.encode("Zé") == list("Zé".encode())
    assert len(tokenizer.encode("<|im_start|><think></think> the")) == 4
    assert tokenizer.encode("<|im_end|>") == [tokenizer.eos]


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_random_weights_have_the_deviation_asked_for(weight_type):
    weight = random_weight(weight_type, (2, 16, 512), np.random.default_rng(0), deviation=0.05)
    assert decoded(weight).shape == (2, 16, 512)
    assert 0.04 < decoded(weight).std() < 0.06
