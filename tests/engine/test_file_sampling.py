import logging

import pytest

from bee_core import Engine
from bee_core.testing.tiny_models import write_tiny_model

NAMES = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
KEYS = {"temp": 0.6, "top_k": 1, "top_p": 0.5, "min_p": 0.0}
KEYS |= {"penalty_repeat": 1.05, "penalty_last_n": 32}


@pytest.fixture
def load(tmp_path):
    def load(keys, **options):
        metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
        path = write_tiny_model(tmp_path / "m.gguf", metadata=metadata)
        return Engine.load(path, backend="cpu", threads=1, max_tokens=8, **options)

    return load


def texts(engine, **options):
    return {engine.generate("Hi", seed=seed, **options).text for seed in range(4)}


def test_the_file_is_above_the_defaults_and_below_a_request(load):
    with load(KEYS) as engine:
        assert [engine.settings[name] for name in NAMES] == list(KEYS.values())
        assert len(texts(engine)) == 1
        assert len(texts(engine, top_k=40, top_p=1, temperature=1)) == 4


def test_a_flag_wins_even_with_the_default_value(load):
    with load(KEYS, top_k=40, temp=0.1) as engine:
        assert [engine.settings[name] for name in NAMES[:3]] == [0.1, 40, 0.5]


def test_what_cannot_be_followed_is_told(load, caplog):
    with caplog.at_level(logging.WARNING, "bee"), load({"top_p": 7.0, "mirostat": 2}) as engine:
        assert (engine.settings["top_p"], engine.settings["mirostat"]) == (0.95, 2)
    assert "top_p 7.0" in caplog.text
