"""Describing a file: what it reads, what it accepts, and what it refuses."""

import re

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bee_core import ConfigError, ModelError, hookimpl
from bee_core.contracts import ops
from bee_core.contracts.model import Architecture
from bee_core.contracts.weights import Weight
from bee_core.models import qwen3
from bee_core.models.builder import GraphBuilder
from bee_core.models.rope import make_rope
from bee_core.plugins import negotiation
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import drive
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import ARCHITECTURES, describe, tiny_file, tiny_model

FILES = {name: tiny_file(name) for name in ARCHITECTURES}


def changed(architecture, tensors=(), **header):
    """A tiny file with other header values; two underscores in a name stand for a dot."""
    file = FILES[architecture]
    keys = {f"{architecture}.{key.replace('__', '.')}": value for key, value in header.items()}
    added = {name: Weight.from_array(name, values) for name, values in dict(tensors).items()}
    return attrs.evolve(file, metadata=file.metadata | keys, weights=file.weights | added)


def logits(model):
    with drive(REFERENCE, model.graph) as driver:
        return driver.prefill(range(12))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_describing_reads_no_tensor(name):
    unreadable = {key: attrs.evolve(w, storage=None) for key, w in FILES[name].weights.items()}
    registry = Registry.discover(installed=False)
    file = attrs.evolve(FILES[name], weights=unreadable)
    model = registry.architectures[name].describe(file, registry.settings())
    assert [op.kind for op in model.graph.ops[-3:]] == ["Select", "Norm", "MatMul"]
    assert len(model.layer_outputs) == file.count("block_count")
    assert model.graph.ops[-3].x is model.layer_outputs[-1]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_misshapen_or_missing_tensor_is_refused(name):
    file = FILES[name]
    for key, weight in file.weights.items():
        wider = attrs.evolve(weight, shape=(*weight.shape[:-1], weight.columns + 1))
        with pytest.raises(ModelError, match=key):
            describe(attrs.evolve(file, weights=file.weights | {key: wider}))
        if key != "output.weight" and not (name == "qwen2" and key.endswith(".bias")):
            rest = {other: w for other, w in file.weights.items() if other != key}
            with pytest.raises(ModelError, match=key):
                describe(attrs.evolve(file, weights=rest))


ABSURD = [0, -1, 1, 3, 0.5, 2**31 - 1, 2**63, 1e300, 1e-300, np.nan, "x", [1], ["x"], np.ones(2)]
OPTIONAL_KEYS = [
    "attention.recurrent_layers",
    "attention.scale",
    "expert_count",
    "nextn_predict_layers",
    "rope.dimension_count",
    "rope.dimension_sections",
    *(f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "yarn_beta_fast")),
    "rope.scaling.original_context_length",
]


@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
@pytest.mark.filterwarnings("error")
def test_any_header_value_is_refused_or_runs(name):
    own = [key.removeprefix(f"{name}.") for key in FILES[name].metadata if key.startswith(name)]
    for key in own + OPTIONAL_KEYS:
        for value in ABSURD:
            try:
                model = describe(changed(name, **{key: value}))
            except ModelError as refusal:
                assert "\n" not in str(refusal)
                continue
            with drive(REFERENCE, model.graph) as driver:
                assert np.isfinite(driver.prefill([1, 2])).all(), (key, value)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (changed("llama", expert_count=8), "8 experts"),
        (changed("qwen3", rope__scaling__type="longrope"), "longrope"),
        (changed("qwen3", attention__value_length=32), "different sizes"),
        (changed("qwen3", attention__head_count_kv=3), "4 heads for 3"),
        (changed("qwen3", block_count=2**31 - 1), "block_count"),
        (changed("llama", attention__causal=False), "bidirectional"),
        (changed("qwen3", block_count=1), r"blk\.1\."),
        (changed("llama", {"blk.0.attn_q.shift": np.ones(1)}), r"blk\.0\.attn_q\.shift"),
        (changed("llama", {"rope_freqs.weight": np.zeros(32)}), "rope_freqs"),
        (changed("llama", {"token_embd.weight": np.ones((9, 128))}), "272 tokens but only 9"),
        (changed("qwen3moe", expert_used_count=9), "9 for 8"),
        (changed("qwen3moe", {"blk.0.ffn_gate_exps.scale": np.ones(8)}), "ffn_gate_exps.scale"),
        (changed("qwen35", rope__dimension_sections=np.array([9, 9, 9, 0])), "sections"),
    ],
)
def test_refusals_name_their_cause(file, cause):
    with pytest.raises(ModelError, match=cause):
        describe(file)


@pytest.mark.parametrize(
    ("key", "value"),
    [("final_logit_softcapping", 30.0), ("attention.rope_pattern", np.array([True, False]))],
)
def test_a_key_that_nothing_reads_is_refused(key, value, caplog):
    class Released:  # Written before such keys were refused.
        bee_architectures = hookimpl(lambda: [Architecture("mine", qwen3.describe)])

    registry = Registry.discover([Released], installed=False)
    file = changed("qwen3", **{key: value, "logit_scale": 1.0})
    with pytest.raises(ModelError, match=key):
        negotiation.describe(registry, file, registry.settings())
    renamed = {name.replace("qwen3", "mine"): each for name, each in file.metadata.items()}
    file = attrs.evolve(file, metadata=renamed | {"general.architecture": "mine"})
    negotiation.describe(registry, file, registry.settings())
    assert key in caplog.text


@pytest.mark.parametrize(
    ("name", "advice"),
    [("gemma4", "bee-model-gemma"), ("phi3", "bee-model-llama-like"), ("gemma3n", "None of Bee's")],
)
def test_a_family_that_is_not_installed_is_refused_with_its_package(name, advice):
    registry, file = Registry.discover(installed=False), tiny_file()
    file = attrs.evolve(file, metadata={"general.architecture": name})
    with pytest.raises(ModelError, match=f"{name}.*{advice}"):
        negotiation.describe(registry, file, registry.settings())


def test_stacked_projections_equal_separate_ones():
    assert (logits(tiny_model("qwen35", stacked=True)) == logits(tiny_model("qwen35"))).all()

    tensors = {}
    for suffix in ("weight", "bias"):
        parts = [f"blk.0.attn_{part}.{suffix}" for part in "qkv"]
        whole = np.concatenate([FILES["qwen2"].weights[part].floats() for part in parts])
        tensors |= {f"blk.0.attn_qkv.{suffix}": whole, **dict.fromkeys(parts)}
    assert (logits(tiny_model("qwen2", tensors=tensors)) == logits(tiny_model("qwen2"))).all()


def test_fused_experts_equal_separate_ones():
    parts = [f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up")]
    fused = np.concatenate([FILES["qwen3moe"].weights[part].floats() for part in parts], axis=1)
    tensors = {"blk.0.ffn_gate_up_exps.weight": fused, **dict.fromkeys(parts)}
    assert (logits(tiny_model("qwen3moe", tensors=tensors)) == logits(tiny_model("qwen3moe"))).all()


@pytest.mark.parametrize(("name", "options"), [("qwen2", {}), ("qwen35moe", {"stacked": True})])
def test_a_scale_multiplies_its_matrixs_product(name, options):
    tensors = {}
    for key, weight in tiny_file(name, **options).weights.items():
        stem = key.removesuffix(".weight")
        if re.search(r"(attn_(q|output|qkv_gate)|ffn_(gate|down|down_exps)|^output)$", stem):
            scales = 2.0 ** np.arange(1, 1 + (weight.shape[0] if "exps" in stem else 1))
            shrunk = weight.floats() / scales.reshape(-1, *[1] * (len(weight.shape) - 1))
            tensors |= {key: shrunk, f"{stem}.scale": scales, f"{stem}.input_scale": np.ones(1)}
    scaled, plain = tiny_model(name, tensors=tensors, **options), tiny_model(name, **options)
    np.testing.assert_allclose(logits(scaled), logits(plain), atol=2e-3)


def test_ollamas_layout_of_qwen35_runs():
    tensors = dict.fromkeys(("v.blk.0.ln1.weight", "mm.0.bias", "mtp.fc.weight"), np.ones(4))
    for name in ("blk.0.ssm_dt", "blk.2.ssm_dt"):
        tensors |= {name: FILES["qwen35"].weights[f"{name}.bias"].floats(), f"{name}.bias": None}
    metadata = {
        "qwen35.attention.head_count_kv": np.array([0, 2, 0, 2], np.uint32),
        "qwen35.full_attention_interval": None,
    }
    ollamas = tiny_model("qwen35", tensors=tensors, metadata=metadata)
    assert (logits(ollamas) == logits(tiny_model("qwen35"))).all()


def test_prediction_blocks_are_skipped():
    extra = {"blk.4.nextn.eh_proj.weight": np.ones((128, 256))}
    model = describe(changed("qwen35", extra, block_count=5, nextn_predict_layers=1))
    assert (logits(model) == logits(tiny_model("qwen35"))).all()


YARN = {"rope__scaling__type": "yarn", "rope__scaling__factor": 4.0}


@pytest.mark.parametrize(
    ("header", "flags", "context"),
    [
        ({}, {}, 4096),
        ({}, {"rope_scale": 2.0}, 8192),
        ({}, {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 3000}, 12000),
        (YARN | {"rope__scaling__original_context_length": 1024}, {}, 4096),
        (YARN | {"rope__scaling__original_context_length": 4096}, {}, 16384),
        (YARN | {"rope__scaling__original_context_length": 1024}, {"rope_scale": 8.0}, 8192),
        (YARN | {"rope__scaling__original_context_length": 1024}, {"rope_scaling": "none"}, 1024),
    ],
)
def test_trained_context_follows_scaling(header, flags, context):
    assert describe(changed("qwen3", **header), **flags).trained_context == context


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"rope_scale": 4.0, "rope_freq_scale": 0.5}, "--rope-freq-scale"),
        ({"rope_freq_base": 1.0}, "--rope-freq-base"),
        ({"rope_freq_scale": 1e-30}, "--rope-scale"),
        ({"rope_scaling": "yarn"}, "--rope-scale"),
    ],
)
def test_senseless_rope_flags_are_refused(flags, named):
    with pytest.raises(ConfigError, match=named):
        describe(FILES["qwen3"], **flags)


@given(st.integers(1, 20), st.integers(0, 9), st.integers(0, 9))
def test_axes_take_turns_until_their_sections_are_spent(extra, height, width):
    time = 2 * max(height, width) + extra
    axes = make_rope(2 * (time + height + width), 1e4, sections=(time, height, width)).axes
    assert np.flatnonzero(axes == 1).tolist() == list(range(1, 3 * height, 3))
    assert np.flatnonzero(axes == 2).tolist() == list(range(2, 3 * width, 3))


def test_the_builder_refuses_weights_that_do_not_fit():
    graph = GraphBuilder()
    x = graph.input("x", 64)
    with pytest.raises(ModelError, match=r"MatMul.*fc.*\(8, 32\).*\(8, 64\)"):
        graph.linear(x, ops.Linear(Weight.from_array("fc", np.ones((8, 32)))))
    with pytest.raises(ModelError, match="RoPE turns 128 of 64"):
        graph.add(ops.StoreKeys(k=x, v=x, layer=0, kv_heads=1, head_dim=64, rope=make_rope(128, 9)))
