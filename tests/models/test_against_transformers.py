"""Llama, Qwen2 and each RoPE scaling, against logits that transformers computed."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from bee_core.testing.driver import drive
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import describe, tiny_file

cases = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("transformers_cases.py"))))
RECORDED = dict(np.load(cases.RECORDING))
TOLERANCE = 0.02  # On logits of deviation 2.5; only the float16 cache differs.

YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
YARN_FLAGS = {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 64}
BETAS = {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.25}


def as_gguf(family):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    tensors = {}
    for name, values in cases.checkpoint(family).items():
        if family == "llama" and ("q_proj" in name or "k_proj" in name):  # Halves become pairs.
            halves = values.reshape(-1, 2, cases.HEAD_DIM // 2, cases.WIDTH)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def difference(case, header, flags):
    family = cases.CASES[case][0]
    tensors = as_gguf(family)
    if case == "llama3":
        factors = RECORDED["llama-frequencies"] / RECORDED["llama3-frequencies"]
        tensors["rope_freqs.weight"] = factors
    metadata = {f"{family}.rope.scaling.{key}": value for key, value in header.items()}
    file = tiny_file(family, head_dim=cases.HEAD_DIM, tensors=tensors, metadata=metadata)
    with drive(REFERENCE, describe(file, **flags).graph) as driver:
        return np.abs(driver.prefill(cases.TOKENS)[cases.KEPT] - RECORDED[case]).max()


@pytest.mark.parametrize(
    ("case", "header", "flags"),
    [
        ("llama", {}, {}),
        ("llama3", {}, {}),
        ("qwen2", {}, {}),
        ("linear", {"type": "linear", "factor": 4.0}, {}),
        ("linear", {}, {"rope_freq_scale": 0.25}),
        ("linear", YARN, {"yarn_ext_factor": 0.0}),
        ("yarn", YARN, {}),
        ("yarn", {}, YARN_FLAGS),
        ("yarn-betas", YARN | BETAS, {}),
        ("yarn-betas", YARN, BETAS),
        ("qwen2", YARN, {"rope_scaling": "none"}),
    ],
)
def test_logits_match(case, header, flags):
    assert difference(case, header, flags) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "header", "flags"),
    [
        ("yarn", {}, {}),
        ("yarn-betas", YARN, {}),
        ("yarn", YARN, {"yarn_attn_factor": 0.9}),
        ("llama", {}, {"rope_freq_base": 20000.0}),
    ],
)
def test_another_rope_shows(case, header, flags):
    assert difference(case, header, flags) > 10 * TOLERANCE
