import numpy as np
import pytest

from bee_core import Engine
from bee_core.contracts.options import Settings
from bee_core.loading.gguf_file import open_gguf
from bee_core.planning.key_scales import measure_key_scales
from bee_core.testing.driver import make_program
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import describe, tiny_file, write_tiny_model
from bee_core.text.tokenizer import Tokenizer

TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()


class CountingDevice:
    def __init__(self):
        self.loads = 0

    def load(self, graph, limits):
        self.loads += 1
        return REFERENCE.open(Settings({})).load(make_program(REFERENCE, graph))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def measure(path, device=None):
    file, load = open_gguf(path), (device or CountingDevice()).load
    return np.stack(measure_key_scales(load, describe(file), Tokenizer(file)))


def with_outliers(architecture, channels):
    """Norm weights that make those key channels 50 times larger, and leave every score alone."""
    factors = np.ones(64, np.float32)
    factors[channels] = 50
    return {
        name: weight.floats() * (factors if "k_norm" in name else 1 / factors)
        for name, weight in tiny_file(architecture).weights.items()
        if name.endswith(("attn_k_norm.weight", "attn_q_norm.weight"))
    }


def error_of_cache(path):
    logits = []
    for cache_type in ("f16", "q4_0"):
        with Engine.load(path, cache_type_k=cache_type, kv_tail_tokens=0, threads=1) as engine:
            logits.append(engine.logits(TOKENS))
    return np.square(logits[1] - logits[0]).mean()


@pytest.mark.parametrize(
    ("architecture", "channels"), [("qwen3", [3, 35]), ("qwen35", [2, 10, 40])]
)
def test_outlier_channels_are_scaled_back_and_do_no_harm(tmp_path, architecture, channels):
    plain = write_tiny_model(tmp_path / "plain.gguf", architecture)
    tensors = with_outliers(architecture, channels)
    planted = write_tiny_model(tmp_path / "planted.gguf", architecture, tensors=tensors)
    ratios = measure(plain) / measure(planted)
    assert ratios[..., channels] == pytest.approx(50, rel=0.3)
    assert np.delete(ratios, channels, axis=2) == pytest.approx(1, rel=0.3)
    assert error_of_cache(planted) < 1.3 * error_of_cache(plain)


def test_a_key_bias_does_no_harm(tmp_path):
    slow = {"qwen2.rope.freq_base": 1e6}
    bias = np.zeros((2, 64), np.float32)
    bias[:, [31, 63]] = 50
    tensors = {f"blk.{layer}.attn_k.bias": bias.ravel() for layer in range(2)}
    plain = write_tiny_model(tmp_path / "plain.gguf", "qwen2", metadata=slow)
    planted = write_tiny_model(tmp_path / "planted.gguf", "qwen2", metadata=slow, tensors=tensors)
    assert error_of_cache(planted) < 1.5 * error_of_cache(plain)


@pytest.mark.parametrize("filler", [0.0, np.nan, 1e30])
def test_a_damaged_layer_gets_usable_scales(tmp_path, filler):
    tensors = {"blk.0.attn_k.weight": np.full((128, 128), filler, np.float32)}
    scales = measure(write_tiny_model(tmp_path / "tiny.gguf", tensors=tensors))
    assert ((scales >= 2**-7) & (scales <= 2**7)).all()


def test_the_result_is_kept_until_the_file_changes(tmp_path):
    path, device = write_tiny_model(tmp_path / "tiny.gguf"), CountingDevice()
    first = measure(path, device)
    assert np.array_equal(measure(path, device), first)
    assert device.loads == 1
    write_tiny_model(path, seed=1)
    assert not np.array_equal(measure(path, device), first)


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, cache, monkeypatch):
    path = write_tiny_model(tmp_path / "tiny.gguf")
    first = measure(path)
    (entry,) = (cache / "key-scales").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"\x7f"):
        entry.write_bytes(damaged)
        assert np.array_equal(measure(path), first)
        assert entry.read_bytes() == whole
    monkeypatch.setenv("BEE_CACHE", str(path))  # A file, where a folder should be.
    assert np.array_equal(measure(path), first)
