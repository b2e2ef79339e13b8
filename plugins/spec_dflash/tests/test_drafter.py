"""The drafter alone, without an engine: golden logits, its context, and what it refuses."""

import contextlib
import json
import logging

import attrs
import gguf
import numpy as np
import pytest
from bee_spec_dflash.strategy import plan

from bee_core import BeeError
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Budget, Committed, DraftRequest, StrategyContext
from bee_core.contracts.weights import ArrayStorage, ModelFile, Weight
from bee_core.host_rows import HostRows
from bee_core.loading.gguf_file import open_gguf
from bee_core.testing.driver import installed
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import describe, tiny_model

FILES = ["", "model.safetensors", "upstream.gguf", "bee.gguf"]
LIMITS = Limits(slots=2, context=512, prefill_rows=128, draft_rows=16, wanted_rows=32)


def planned(target, path, file=None, **options):
    settings = installed().settings().replace(spec_draft_model=str(path), **options)
    file = file or (open_gguf(path) if path.suffix == ".gguf" else None)
    return plan(StrategyContext(settings, target, None, LIMITS, file))


@contextlib.contextmanager
def opened(drafter, backend="reference"):
    backend = REFERENCE if backend == "reference" else installed().backends[backend]
    with (
        contextlib.closing(backend.open(installed().settings(threads=1))) as device,
        contextlib.closing(device.load(drafter.program)) as runner,
    ):
        yield drafter.open(runner)


class Golden:
    def __init__(self, shared, family):
        self.folder = shared / "fixtures" / f"dflash-{family}"
        self.target = describe(open_gguf(shared / "fixtures" / f"{family}.gguf"))
        expected = np.load(self.folder / "expected.npz")
        self.tokens = expected["tokens"].astype(np.int32)
        self.hidden = expected["target_hidden"].astype(np.float32)
        self.starts, self.logits = expected["starts"].tolist(), expected["draft_logits"]

    def plan(self, name="upstream.gguf", file=None, **options):
        return planned(self.target, self.folder / name, file, **options)

    def edited(self, metadata=(), tensors=(), **options):
        file = open_gguf(self.folder / "upstream.gguf")
        weights = {name: w for name, w in (file.weights | dict(tensors)).items() if w is not None}
        file = attrs.evolve(file, metadata=file.metadata | dict(metadata), weights=weights)
        return self.plan(file=file, **options)

    def commit(self, strategy, start, stop, slot=0, prefill=False, upcoming=0):
        run = Committed(slot, start, self.tokens[start:stop], upcoming)
        strategy.observe([run], HostRows(self.hidden[start:stop]), prefill)

    def request(self, start, slot=0, depth=15):
        return DraftRequest(slot, self.tokens[: start + 1], Budget(depth))

    def draft(self, strategy, start, slot=0):
        return strategy.logits([self.request(start, slot)], [15]).numpy().copy()

    def rounds(self, drafter, backend="reference"):
        with opened(drafter, backend) as strategy:
            found = []
            for start, stop in zip([0, *self.starts], self.starts, strict=False):
                self.commit(strategy, start, stop, prefill=start == 0)
                found.append(self.draft(strategy, stop))
        return np.array(found)


@pytest.fixture
def golden(shared):
    return Golden(shared, "qwen3")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_draft_logits_match_z_lab_in_all_four_rounds(shared, family, name, backend):
    golden = Golden(shared, family)
    assert np.abs(golden.rounds(golden.plan(name), backend) - golden.logits).max() < 0.05


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_quantised_drafter_drafts_the_same_tokens(golden, backend):
    def quantised(weight):
        data = gguf.quantize(weight.floats(), gguf.GGMLQuantizationType.Q8_0).ravel()
        return Weight(weight.name, "Q8_0", weight.shape, data.nbytes, ArrayStorage(data))

    weights = open_gguf(golden.folder / "upstream.gguf").weights
    matrices = {name: quantised(w) for name, w in weights.items() if len(w.shape) == 2}
    found = golden.rounds(golden.edited(tensors=matrices), backend)
    assert np.mean(found.argmax(-1) == golden.logits.argmax(-1)) > 0.9


def test_a_reduced_vocabulary_takes_its_rows_from_the_targets_head(golden):
    best = golden.logits[0].argmax(-1)
    ids = np.union1d(best, np.arange(0, 512, 7))[::-1].astype(np.int64)
    table = Weight("d2t", "I64", ids.shape, ids.nbytes, ArrayStorage(ids.view(np.uint8)))
    drafter = golden.edited(tensors={"d2t": table})
    assert np.abs(golden.rounds(drafter) - golden.logits[..., ids]).max() < 0.05
    with opened(drafter) as strategy:
        golden.commit(strategy, 0, golden.starts[0], prefill=True)
        assert strategy.propose([golden.request(golden.starts[0])])[0].tokens == best.tolist()


def test_sequences_draft_together_as_they_do_alone(golden):
    first, last = golden.starts[0], golden.starts[-1]
    with opened(golden.plan()) as strategy:
        golden.commit(strategy, 0, first - 3, slot=1, prefill=True)
        golden.commit(strategy, 0, last - 5, slot=0, prefill=True)
        runs = [(1, first - 3, first), (0, last - 5, last)]
        strategy.observe(
            [Committed(slot, start, golden.tokens[start:stop]) for slot, start, stop in runs],
            HostRows(np.concatenate([golden.hidden[start:stop] for _, start, stop in runs])),
            False,
        )
        found = strategy.logits([golden.request(first, 1), golden.request(last, 0)], [15, 15])
        assert np.abs(found.numpy().reshape(2, 15, -1) - golden.logits[[0, -1]]).max() < 0.05


def test_plain_steps_and_a_checkpoint_lose_no_context(golden):
    last = golden.starts[-1]
    with opened(golden.plan()) as strategy:
        golden.commit(strategy, 0, 10, prefill=True)
        for position in range(10, last):
            golden.commit(strategy, position, position + 1)
        snapshot = strategy.save(0)
        golden.commit(strategy, 0, 5, slot=1, prefill=True)
        golden.commit(strategy, 5, 6, slot=1)
        strategy.restore(1, golden.tokens[:last], snapshot)
        for slot in (0, 1):
            assert np.abs(golden.draft(strategy, last, slot) - golden.logits[-1]).max() < 0.05


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("announced", [True, False])
def test_only_the_latest_tokens_are_seen(golden, announced, backend):
    stop = golden.starts[-1]
    with opened(golden.plan(spec_dflash_cross_ctx=20), backend) as strategy:
        for start in range(0, stop, 25):
            end = min(start + 25, stop)
            golden.commit(strategy, start, end, prefill=True, upcoming=announced * (stop - end))
        found = golden.draft(strategy, stop)
    with opened(golden.plan(), backend) as strategy:
        run = Committed(0, 0, golden.tokens[stop - 20 : stop])
        strategy.observe([run], HostRows(golden.hidden[stop - 20 : stop]), True)
        assert np.abs(found - golden.draft(strategy, stop)).max() < 0.05
    assert np.abs(found - golden.logits[-1]).max() > 0.5


ONES = Weight.from_array("extra", np.ones(128))


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        ({}, {"markov_w1.weight": ONES}, "DSpark"),
        ({"lilicorr.hidden_size": 64}, {}, "LiliCorr"),
        ({"dflash.embedding_scale": 11.3}, {}, "embedding_scale"),
        ({"dflash.logit_scale": 0.5}, {}, "logit_scale"),
        ({"dflash.final_logit_softcapping": 30.0}, {}, "softcapping"),
        ({"dflash.attention.value_scale": 0.7}, {}, "value_scale"),
        ({"dflash.hidden_activation": "gelu"}, {}, "gelu"),
        ({"dflash.attention.rope_pattern": np.array([1, 0])}, {}, "rope_pattern"),
        ({}, {"blk.0.attn_sinks.weight": attrs.evolve(ONES, name="attn_sinks")}, "attn_sinks"),
        ({}, {"blk.0.attn_v.weight": None}, "attn_v"),
        ({}, {"fc.weight": None}, "lacks the tensor fc"),
        ({"dflash.target_layers": np.array([1, 9])}, {}, "another target.*9 layers.* 4"),
        ({"dflash.target_layers": np.array([3, 1])}, {}, "not rising"),
        ({"dflash.target_layers": "all"}, {}, "target layers"),
        ({"tokenizer.ggml.mask_token_id": 512}, {}, "mask token 512"),
        ({"tokenizer.ggml.tokens": ["x"] * 512}, {}, "another vocabulary.*token 0"),
        ({"general.architecture": "llama"}, {}, "llama.*not a DFlash"),
    ],
)
def test_what_would_draft_badly_is_refused_by_name(golden, metadata, tensors, named):
    with pytest.raises(BeeError, match=named):
        golden.edited(metadata, tensors)


@pytest.mark.parametrize("name", FILES)
def test_a_drafter_for_another_target_is_refused(golden, name):
    with pytest.raises(BeeError, match=r"another target.*hidden size of 128.* 256"):
        planned(tiny_model("qwen3", width=256, layers=4), golden.folder / name)


def test_a_drafter_for_another_family_of_the_same_shape_is_noticed(golden, shared, caplog):
    folder = shared / "fixtures" / "dflash-qwen35"
    for name in ("upstream.gguf", "bee.gguf"):
        with pytest.raises(BeeError, match=r"another target.*tokenizer 'qwen35'"):
            planned(golden.target, folder / name)
    with caplog.at_level(logging.WARNING, "bee"):
        golden.plan("")
        assert not caplog.text
        planned(golden.target, folder)
    assert "RoPE base is 1e+07, not 1e+06" in caplog.text


def zlab_copy(golden, folder, **changes):
    config = json.loads((golden.folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(golden.folder / "model.safetensors")
    return planned(golden.target, folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForCausalLM"], "dflash_config": None}, "Llama.*bee convert"),
        ({"num_target_layers": 36}, "another target.*36 layers"),
        ({"vocab_size": 151936}, "another target.*151936"),
        ({"hidden_size": "wide"}, "embedding_length"),
        ({"rope_theta": 10**400}, "freq_base needs a number"),
        ({"hidden_act": "a\n\ud800"}, r"hidden_activation = 'a\\n\\ud800'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"attention_value_scale": 0.7}, "value_scale = 0.7"),
        ({"input_embedding_scale": 11.3}, "embedding_scale = 11.3"),
        ({"output_multiplier": 0.5}, "logit_scale = 0.5"),
    ],
)
def test_a_z_lab_config_is_checked(golden, tmp_path, changes, named):
    with pytest.raises(BeeError, match=named):
        zlab_copy(golden, tmp_path, **changes)


def test_other_spellings_of_a_z_lab_config_mean_the_same(golden, tmp_path):
    drafter = zlab_copy(
        golden,
        tmp_path,
        dflash_config={"mask_token_id": 498, "block_size": 16},
        aux_hidden_state_layer_ids=[1, 3],
        block_size=None,
        rope_theta=None,
        rope_parameters={"rope_theta": 1e6, "rope_type": "default"},
    )
    assert drafter.taps == (0, 2)
    assert np.abs(golden.rounds(drafter) - golden.logits).max() < 0.05


@pytest.mark.parametrize(
    ("stated", "metadata"),
    [
        ({"use_swa": True, "swa_window_size": 20}, {"dflash.attention.sliding_window": 20}),
        ({"causal": True}, {"dflash.attention.causal": True}),
    ],
)
def test_a_z_lab_configs_masks_are_those_of_its_gguf(golden, tmp_path, stated, metadata):
    own = {"mask_token_id": 498, "target_layer_ids": [0, 2]}
    found = golden.rounds(zlab_copy(golden, tmp_path, dflash_config=own | stated))
    assert np.abs(found - golden.rounds(golden.edited(metadata))).max() < 0.05
    assert np.abs(found - golden.logits).max() > 0.5


def test_the_speculators_format_keeps_its_sizes_apart(golden, tmp_path):
    config = json.loads((golden.folder / "config.json").read_text())
    sizes = {key: config[key] for key in ("hidden_size", "num_hidden_layers", "rope_theta")}
    drafter = zlab_copy(golden, tmp_path, transformer_layer_config=sizes, **dict.fromkeys(sizes))
    assert np.abs(golden.rounds(drafter) - golden.logits).max() < 0.05


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(golden, tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(BeeError, match=r"mask_embedding\.pt"):
        zlab_copy(golden, tmp_path)


def test_qwen3s_positions_say_nothing_of_the_target(golden, caplog):
    llama = {"qwen3.rope.freq_base": 5e5, "qwen3.context_length": 131072}
    file = attrs.evolve(golden.target.file, metadata=golden.target.file.metadata | llama)
    with caplog.at_level(logging.WARNING, "bee"):
        planned(attrs.evolve(golden.target, file=file), golden.folder)
    assert not caplog.text


def qwen3_8b_drafter(target_layers):
    """The published drafter's header, and a target's. No weight has any bytes."""

    def weight(name, *shape):
        kind, size = ("F16", 2) if len(shape) == 2 else ("F32", 4)
        return Weight(name, kind, shape, size * int(np.prod(shape)), ArrayStorage(None))

    shapes = {"fc": (4096, 5 * 4096), "enc.output_norm": (4096,), "output_norm": (4096,)}
    layer = dict.fromkeys(["attn_norm", "ffn_norm"], (4096,))
    layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (128,))
    layer |= dict.fromkeys(["attn_q", "attn_output"], (4096, 4096))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (1024, 4096))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (12288, 4096)) | {"ffn_down": (4096, 12288)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(5) for name, shape in layer.items()}
    keys = {
        "block_count": 5,
        "context_length": 4096,
        "embedding_length": 4096,
        "feed_forward_length": 12288,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "target_layers": np.array([2, 10, 18, 26, 34]),
    }
    metadata = {f"dflash.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": 151669}
    weights = {f"{name}.weight": weight(name, *shape) for name, shape in shapes.items()}
    table, tiny = weight("table", 151936, 4096), tiny_model()
    outputs = tiny.layer_outputs[:1] * target_layers
    target = attrs.evolve(tiny, embedding=table, head=table, layer_outputs=outputs)
    file = ModelFile(tiny.file.path, metadata, weights)
    settings = installed().settings().replace(spec_draft_model="x", spec_dflash_cross_ctx=1024)
    return plan(StrategyContext(settings, target, None, Limits(1, 40960, 512, 16, 16), file))


def test_the_qwen3_8b_drafters_context_takes_under_32_mib():
    (footprint,) = (
        installed().backends["cpu"].size([qwen3_8b_drafter(36).program], installed().settings())
    )
    assert 20 * 2**20 <= footprint.kv_cache.total < 32 * 2**20


def test_taps_spaced_for_another_depth_draw_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "bee"):
        qwen3_8b_drafter(36)
        assert not caplog.text
        qwen3_8b_drafter(64)
    assert "36 layers" in caplog.text
