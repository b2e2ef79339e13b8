"""Tiny models, rotated here with a dense matrix, must give the logits that they gave before."""

import attrs
import numpy as np
import pytest

from bee_core import ModelError
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import Feed, drive, installed
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import tiny_file

SIZE = 32
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(SIZE)] for i in range(SIZE)])
KINDS = ("attn_q", "attn_v", "attn_qkv", "attn_output", "ssm_out", "ffn_up", "ffn_down")
OPTIONS = {"delta_dim": 32, "delta_value_heads": 6, "weight_type": "F32"}


def rotated_file(architecture="qwen35", *, signed=True, tied=False, **changes):
    plain = tiny_file(architecture, tied=tied, **OPTIONS)
    names = [name for name in plain.weights if name.split(".")[-2] in (*KINDS, "output")]
    widths = sorted({plain.weights[name].columns for name in names})
    rng = np.random.default_rng(0)
    signs = {width: rng.choice([-1, 1] if signed else [1], width) for width in widths}
    tensors = {}
    for name in [*names, "token_embd.weight"]:
        values = plain.weights[name].floats()
        if "ssm_out" in name:  # Value head j is of key head j % 2. Put each key head's together.
            values = values.reshape(-1, 6, 32)[:, [0, 2, 4, 1, 3, 5]].reshape(values.shape)
        runs = (values * signs[values.shape[1]]).reshape(-1, SIZE)
        tensors[name] = (runs @ HADAMARD / SIZE**0.5).reshape(values.shape)
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": SIZE,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "sign_widths": np.array(widths) if signed else None,
        "sign_values": np.concatenate(list(signs.values())) if signed else None,
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    metadata = {f"prism.hadamard.{key}": value for key, value in (keys | changes).items()}
    return plain, tiny_file(architecture, tied=tied, tensors=tensors, metadata=metadata, **OPTIONS)


def logits(file, registry=None):
    settings = installed().settings(threads=1)
    graph = describe(registry or installed(), file, settings).graph
    with drive(installed().backends["cpu"], graph, settings=settings) as driver:
        return driver.prefill(range(40))


@pytest.mark.parametrize(
    "options", [{}, {"signed": False}, {"tied": True}, {"architecture": "llama"}], ids=str
)
def test_rotated_weights_give_the_plain_logits(options):
    plain, rotated = rotated_file(**options)
    np.testing.assert_allclose(logits(rotated), logits(plain), atol=0.01)
    assert np.abs(logits(attrs.evolve(rotated, metadata=plain.metadata)) - logits(plain)).max() > 1


@pytest.mark.parametrize("tied", [False, True])
def test_a_dflash_drafter_drafts_as_it_does_for_the_plain_model(random_dflash, tied):
    dflash = pytest.importorskip("bee_spec_dflash.drafter")
    settings, drafts = installed().settings(threads=1), []
    for file in rotated_file(tied=tied):
        target = describe(installed(), file, settings)
        graph = dflash.describe(open_gguf(random_dflash("qwen35")), target).draft
        with drive(REFERENCE, graph, recent=64) as driver:  # It does not round a matmul's inputs.
            drafts.append(driver.run(Feed([5, 6, 7], parents=[-1, 0, 1])).result)
    np.testing.assert_allclose(*drafts, atol=0.01)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "version = 3"),
        ({"transform": "fourier"}, "fourier"),
        ({"axis": None}, "axis"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 256}, "runs of 256"),
        ({"weight_names": "output.weight"}, "list of names"),
        ({"weight_names": ["output_norm.weight"]}, "output_norm.weight"),
        ({"weight_names": ["blk.9.ffn_up.weight"]}, "blk.9"),
        ({"inverse_weight_names": ["other.weight"]}, "other.weight"),
        ({"tied_output": True}, "do not fit"),
        ({"sign_values": np.zeros(576)}, "sign_values"),
        ({"sign_widths": None}, "sign_values"),
        ({"sign_widths": np.array([576])}, "width of 128"),
        ({"twist": 1}, "prism.hadamard.twist"),
        ({"architecture": "qwen3moe", "weight_names": ["blk.0.ffn_up_exps.weight"]}, "ffn_up_exps"),
    ],
)
def test_unusable_keys_are_named(changes, cause):
    with pytest.raises(ModelError, match=cause):
        logits(rotated_file(**changes)[1])


def test_without_the_plugin_the_file_is_refused():
    with pytest.raises(ModelError, match=r"prism\.hadamard.*bee-model-bonsai"):
        logits(rotated_file()[1], Registry.discover(installed=False))
