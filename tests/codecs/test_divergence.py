"""What a cache type does to the model's predictions, with and without the keys that ruin them."""

import functools

import numpy as np
import pytest

from bee_core import Engine
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import tiny_file, write_tiny_model

TOKENS = np.random.default_rng(0).integers(0, 256, 640).tolist()
INSTALLED = Registry.discover().codecs
TYPES = [
    pytest.param(name, marks=pytest.mark.skipif(name not in INSTALLED, reason="not installed"))
    for name in ("q4_0", "turbo4", "turbo3", "turbo3_tcq")
]


def offsets():
    """Qwen2.5's key biases, in the two channels that RoPE turns most slowly."""
    bias = np.zeros((2, 64), np.float32)
    bias[:, [31, 63]] = 50
    return {f"blk.{layer}.attn_k.bias": bias.ravel() for layer in range(2)}


def outliers():
    """Small Qwen3's outsized key channels. Queries shrink to match, so no score changes."""
    factors = np.ones(64, np.float32)
    factors[[3, 35]] = 50
    return {
        name: weight.floats() * (factors if "k_norm" in name else 1 / factors)
        for name, weight in tiny_file("qwen3").weights.items()
        if name.endswith(("attn_k_norm.weight", "attn_q_norm.weight"))
    }


@pytest.fixture(scope="module")
def divergence(tmp_path_factory):
    """Median and 99.9% KL divergence from f16, and the share of top tokens that change."""

    @functools.cache
    def model(architecture, plant):
        path, slow = tmp_path_factory.mktemp("model"), {f"{architecture}.rope.freq_base": 1e6}
        tensors = plant() if plant else {}
        return write_tiny_model(path / "tiny.gguf", architecture, metadata=slow, tensors=tensors)

    @functools.cache
    def logprobs(path, keys="f16", values="f16"):
        options = {"cache_type_k": keys, "cache_type_v": values, "kv_tail_tokens": 0}
        with Engine.load(path, backend="cpu", threads=1, ctx_size=640, **options) as engine:
            logits = engine.logits(TOKENS, first=128).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def measure(architecture, plant, *types):
        path = model(architecture, plant)
        exact, lossy = logprobs(path), logprobs(path, *types)
        each = (np.exp(exact) * (exact - lossy)).sum(axis=1)
        changed = np.mean(exact.argmax(axis=1) != lossy.argmax(axis=1))
        return *np.quantile(each, [0.5, 0.999]), changed

    return measure


@pytest.mark.parametrize(("architecture", "plant"), [("qwen2", offsets), ("qwen3", outliers)])
@pytest.mark.parametrize("sides", ["K", "V", "KV"])
@pytest.mark.parametrize("name", TYPES)
def test_planted_keys_cost_little_more_than_ordinary_ones(
    divergence, name, sides, architecture, plant
):
    types = [name if side in sides else "f16" for side in "KV"]
    median, tail, changed = divergence(architecture, None, *types)
    planted = divergence(architecture, plant, *types)
    assert 0 < planted[0] < 1.5 * median
    assert planted[1] < 3 * tail  # It is close to the worst of 512 tokens, and so is noisy.
    assert planted[2] < 1.5 * changed + 0.02


def test_the_default_is_lossless_and_two_bits_warn(load, caplog):
    settings = load().settings
    assert (settings["cache_type_k"], settings["cache_type_v"], caplog.text) == ("f16", "f16", "")
    pytest.importorskip("bee_kvquant_turbo")
    load(cache_type_k="turbo2")
    assert [each.levelname for each in caplog.records if "turbo2" in each.message] == ["WARNING"]
