import gguf
import numpy as np
import pytest

from bee_core.builtin.codecs.blocks import LEVELS, block_format
from bee_core.builtin.codecs.floats import BF16Format
from bee_core.page_parts import page_mean


def balanced_page():
    """Its mean is zero, so what is left of a format is llama.cpp's own rounding."""
    half = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16)
    return np.concatenate([half, -half]).astype(np.float32)


@pytest.mark.parametrize("name", LEVELS)
def test_blocks_are_the_size_of_llama_cpps(name):
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    assert block_format(name, 128).nbytes == 128 * 4 * block_bytes + 256


@pytest.mark.parametrize("name", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"])
def test_error_is_no_more_than_llama_cpps(name):
    values, kind = balanced_page(), gguf.GGMLQuantizationType[name.upper()]
    page_format = block_format(name, 64)
    ours = page_format.decode(page_format.encode(values, 0))
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert np.square(ours - values).mean() <= 1.01 * np.square(theirs - values).mean()


def test_iq4_nl_has_llama_cpps_levels():
    assert LEVELS["iq4_nl"] == tuple(gguf.quants.IQ4_NL.kvalues)


def test_bf16_rounds_as_llama_cpp_does():
    values, kind = balanced_page(), gguf.GGMLQuantizationType.BF16
    assert BF16Format(64).encode(values, 0).tobytes() == gguf.quantize(values, kind).tobytes()


def test_a_mean_leaves_out_skipped_and_huge_tokens():
    values = np.full((128, 32), 2, np.float32)
    values[:4], values[40:90, 0] = 5, np.geomspace(100, 65504, 50)
    assert (page_mean(values, 4) == 2).all()
    assert (page_mean(values, 128) == 0).all()
