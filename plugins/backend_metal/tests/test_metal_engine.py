"""Whole runs on the emulator: speculation, on a card too; the self-check; experts on the CPU."""

import functools
import logging

import numpy as np
import pytest
from bee_backend_metal import tuning
from metal_emulator import EmulatedGpu, emulated, load, on_nvidia

from bee_core.contracts.errors import DeviceError
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Budget, Committed, DraftRequest, StrategyContext
from bee_core.host_rows import HostRows
from bee_core.loading.gguf_file import open_gguf
from bee_core.testing.driver import installed
from bee_core.testing.tiny_models import describe, tiny_model, write_tiny_model

PROMPT = np.random.default_rng(0).integers(97, 101, 140).tolist()
STRATEGIES = {
    "copyspec": {"spec_type": "copyspec"},
    "dflash": {"spec_type": "dflash"},
    "ddtree": {"spec_type": "dflash,ddtree", "tree_budget": 14},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A target that says only four letters, so that its random DFlash drafter is often right."""
    blueprint = pytest.importorskip("bee_spec_dflash.train.blueprint")

    @functools.cache
    def write(architecture):
        folder, model = tmp_path_factory.mktemp("models"), tiny_model(architecture, delta_dim=32)
        head = np.zeros(model.head.shape, np.float32)
        head[97:99] = np.random.default_rng(0).normal(0, 0.35, (2, head.shape[1]))
        head[99:101] = -head[97:99]
        tensors = {"output.weight": head}
        write_tiny_model(folder / "target.gguf", architecture, tensors=tensors, delta_dim=32)
        blank = blueprint.blank(tiny_model(layers=len(model.layer_outputs)), 2, 8, None, seed=0)
        weights = {name: weight.floats() for name, weight in blank.weights.items()}
        blueprint.write(folder / "dflash.gguf", blank, weights, "q8_0")
        return folder / "target.gguf", folder / "dflash.gguf"

    return write


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("architecture", "cache", "matvec"),
    [("qwen3", "f16", "matrix"), ("qwen35moe", "turbo3", "scalar")],
)
def test_speculation_gives_the_text_of_plain_decoding(
    emulator, files, architecture, cache, matvec, strategy
):
    expect_plain_text(emulated(), *files(architecture), cache, strategy, metal_matvec=matvec)


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("matvec", ["scalar", "matrix"])
@pytest.mark.parametrize(("architecture", "cache"), [("qwen3", "f16"), ("qwen35moe", "turbo3")])
def test_speculation_gives_the_text_of_plain_decoding_on_nvidia(
    nvidia_card, files, architecture, cache, matvec, strategy
):
    expect_plain_text(on_nvidia(matvec), *files(architecture), cache, strategy)


def expect_plain_text(metal, target, drafter, cache, strategy, **settings):
    def replies(**options):
        # With this tail, a reply starts to read the first page in its encoded form.
        options |= {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 32}
        with load(target, metal, ctx_size=512, max_tokens=40, **options, **settings) as engine:
            streams = [engine.stream(PROMPT, temperature=t, seed=1) for t in (0, 1.2)]
            return [stream.result for stream in streams]

    drafting = replies(
        spec_draft_model=None if strategy == "copyspec" else drafter,
        spec_draft_n_max=6,
        spec_dm_adaptive=False,
        parallel=2,
        **STRATEGIES[strategy],
    )
    assert [each.tokens for each in drafting] == [each.tokens for each in replies()]
    accepted, drafted = (
        sum(each.timings[name] for each in drafting) for name in ("draft_n_accepted", "draft_n")
    )
    assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_dflash_gives_the_golden_draft_logits(emulator, shared, family):
    dflash = pytest.importorskip("bee_spec_dflash.strategy")
    folder, settings = shared / "fixtures" / f"dflash-{family}", installed().settings()
    golden, file = dict(np.load(folder / "expected.npz")), open_gguf(folder / "upstream.gguf")
    tokens, hidden = golden["tokens"].astype(np.int32), golden["target_hidden"].astype(np.float32)
    target = describe(open_gguf(shared / "fixtures" / f"{family}.gguf"))
    settings = settings.replace(spec_draft_model=str(file.path))
    plan = dflash.plan(StrategyContext(settings, target, None, Limits(1, 512, 128, 16, 16), file))
    strategy, start = plan.open(emulated().open(settings).load(plan.program)), 0
    for stop, wanted in zip(golden["starts"].tolist(), golden["draft_logits"], strict=True):
        accepted = Committed(0, start, tokens[start:stop])
        strategy.observe([accepted], HostRows(hidden[start:stop]), start == 0)
        got = strategy.logits([DraftRequest(0, tokens[: stop + 1], Budget(15))], [15])
        assert np.abs(got.numpy() - wanted).max() < 0.05
        start = stop


@pytest.mark.slow
def test_a_vision_tower_agrees_with_the_cpus(emulator, shared):
    pytest.importorskip("bee_vision")
    folder = shared / "fixtures"
    image = {"type": "image", "image": (folder / "image.png").read_bytes()}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]

    def reply(backend):
        options = {"mmproj": str(folder / "qwen35-mmproj.gguf"), "ctx_size": 512, "threads": 1}
        with emulator.load(folder / "qwen35.gguf", backend=backend, **options) as engine:
            return engine.generate(chat, max_tokens=6, temperature=0).tokens

    assert reply("metal") == reply("cpu")


def test_experts_on_the_cpu_are_not_wired_and_agree_with_the_gpus(emulator, tmp_path):
    path = write_tiny_model(tmp_path / "moe.gguf", "qwen3moe", hidden=768)

    def run(where):
        gpu = EmulatedGpu()
        options = {"metal_experts": where, "ctx_size": 256, "threads": 1}
        with emulator.load(path, emulated(lambda: gpu), **options) as engine:
            logits = engine.logits(PROMPT[:9])
            tokens = engine.generate(PROMPT[:9], max_tokens=4, temperature=0).tokens
            assert sum(buffer.wired_bytes for buffer in gpu.wired) == engine.plan.total.device
            return logits, tokens, engine.plan

    (on_cpu, tokens, split), (on_gpu, wanted, whole) = run("cpu"), run("gpu")
    assert np.abs(on_cpu - on_gpu).max() < 0.05 and tokens == wanted
    banks = 2 * 3 * 8 * 256 * 128 * 2
    assert split.pageable - whole.pageable == banks <= whole.weights.device - split.weights.device


def wrong_silu(text):
    return text.replace("return x * logistic(x);", "return logistic(x);")


@pytest.mark.usefixtures("empty_cache")
def test_a_wrong_kernel_is_named_and_auto_takes_the_cpu(emulator, tmp_path, caplog):
    path = write_tiny_model(tmp_path / "model.gguf")

    def edit(text):
        return wrong_silu(text) if "TYPE_F16 1" in text and "void matmul" in text else text

    broken = emulated(functools.partial(EmulatedGpu, edit), self_check=True)
    with pytest.raises(DeviceError, match=r"ops/silu failed.*--backend cpu"):
        emulator.load(path, broken, ctx_size=256)
    with (
        caplog.at_level(logging.WARNING, "bee"),
        emulator.load(path, broken, backend="auto", ctx_size=256, threads=1) as engine,
    ):
        assert engine.device.startswith("CPU")
    assert "ops/silu" in caplog.text and "Using the CPU" in caplog.text


def decoding_kernels(emulator, monkeypatch, path, matrix_cost, edit=None, **options):
    """Those that a checked run ends up with, if a row of the scalar kernel costs 20."""
    gpu = EmulatedGpu(edit)

    def clock():
        def cost(library, kernel):
            if kernel == "matvec":
                return 20 * dict(library.constants)["ROWS"]
            return matrix_cost if kernel == "matvec_matrix" else 0

        return sum(count * cost(*key) for key, count in gpu.dispatched.items())

    monkeypatch.setattr(tuning, "perf_counter", clock)
    monkeypatch.setattr(tuning, "LEAST_BYTES", 1)
    metal = emulated(lambda: gpu, self_check=True)
    with emulator.load(path, metal, ctx_size=256, **options) as engine:
        gpu.dispatched.clear()
        engine.generate([5], max_tokens=2, temperature=0, ignore_eos=True)
    return {kernel for _, kernel in gpu.dispatched if kernel.startswith("matvec")}


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_the_faster_matvec_is_kept_whatever_the_strategy(emulator, monkeypatch, tmp_path, caplog):
    run = functools.partial(decoding_kernels, emulator, monkeypatch)
    first, second = (write_tiny_model(tmp_path / f"{n}.gguf", layers=n) for n in (1, 2))
    fast_matrices, slow_matrices = 21, 30

    def wrong_lanes(text):
        return text.replace("lane / 16 * 4 + lane / 2 % 4", "lane / 4")

    with caplog.at_level(logging.WARNING, "bee"):
        assert run(first, fast_matrices, wrong_lanes) == {"matvec"}
    assert "take the scalar kernel" in caplog.text
    assert run(first, fast_matrices) == {"matvec_matrix"}
    assert run(first, slow_matrices, spec_type="copyspec") == {"matvec_matrix"}
    assert run(first, fast_matrices, metal_matvec="scalar") == {"matvec"}
    with caplog.at_level(logging.INFO, "bee"):
        assert run(second, slow_matrices, spec_type="copyspec") == {"matvec"}
    assert "--metal-matvec matrix" in caplog.text and "1.5 times as long" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_the_self_check_covers_every_kernel_of_a_run_and_runs_once(emulator, files):
    target, drafter = files("qwen35moe")
    options = {"cache_type_k": "turbo3", "cache_type_v": "q8_0", "spec_draft_model": drafter}

    def checked(gpu):
        metal = emulated(lambda: gpu, self_check=True)
        return emulator.load(target, metal, ctx_size=512, kv_tail_tokens=0, **options)

    first, second = EmulatedGpu(), EmulatedGpu()
    checked(first).close()
    with checked(second) as engine:
        assert not second.dispatched
        engine.generate(PROMPT, max_tokens=12)
    assert len(second.dispatched) > 15
    assert set(second.dispatched) <= set(first.dispatched)
