"""Fitting memory and splitting layers, on a pretend card that computes as the CPU does."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from bee_core import ConfigError, DeviceError, hookimpl
from bee_core.contracts import ops
from bee_core.contracts.backend import REFERENCE_CODECS, Footprint, Memory, Probe
from bee_core.contracts.strategy import Proposal
from bee_core.loading.gguf_file import open_gguf
from bee_core.planning.blueprint import Blueprint
from bee_core.planning.cgroups import memory_limits
from bee_core.planning.fitting import Fitter
from bee_core.planning.memory_plan import Room
from bee_core.planning.sources import Sources
from bee_core.planning.split_experts import mlp_weights
from bee_core.plugins.registry import Registry
from bee_core.testing.reference import REFERENCE

REGISTRY = Registry.discover(installed=False)
CPU = REGISTRY.backends["cpu"]
MIB = 1 << 20


def card(free_bytes=1024 * MIB, available=True, codecs=("f16", "q8_0", "q4_0"), **declared):
    """Each cached token takes 1 KiB of it in f16, each layer 1 MiB, and nothing else any."""

    def size(programs, settings):
        return [
            Footprint(
                weights=Memory(device=MIB * len(program.cache_layers())),
                kv_cache=Memory(device=program.cache.pages * program.page_bytes()),
                recurrent_state=Memory(),
                scratch=Memory(),
                snapshot=MIB,
            )
            for program in programs
        ]

    opened = []
    backend = attrs.evolve(
        CPU, name="card", priority=1000, discrete=True, size=size,
        probe=lambda settings: Probe("no driver", available, free_bytes),
        open=lambda settings: opened.append(True) or CPU.open(settings),
        features=CPU.features - {REFERENCE_CODECS},
    )  # fmt: skip
    backend = attrs.evolve(backend, **declared)
    kernels = [attrs.evolve(REGISTRY.kernels[name, "cpu"], backend="card") for name in codecs]
    return SimpleNamespace(
        bee_backends=hookimpl(lambda: [backend]),
        bee_codec_kernels=hookimpl(lambda: kernels),
        opened=opened,
    )


@pytest.mark.parametrize("speculating", [False, True])
def test_text_that_is_made_during_the_next_pass_is_the_same(load, prompt, strategy, speculating):
    repeating = strategy(lambda request: Proposal(request.tokens[-2:].tolist()))
    on_card = load(plugins=[card(), *[repeating] * speculating], backend="card", parallel=4)
    asked = {"max_tokens": 24, "seed": 1, "top_logprobs": 2, "ignore_eos": True}
    alone = [list(on_card.stream(prompt(20, n), **asked)) for n in range(3)]
    stop = next(piece.text for piece in alone[2][8:] if piece.text)
    stopped = on_card.generate(prompt(20, 2), stop=[stop], **asked)

    whole, cancelled = (on_card.submit(prompt(20, n), **asked) for n in range(2))
    stopping = on_card.submit(prompt(20, 2), stop=[stop], **asked)
    while cancelled.counters.predicted < 6:
        on_card.step()
    assert len(cancelled.pieces) == cancelled.counters.predicted - 1
    cancelled.cancel()
    while on_card.step():
        pass
    assert list(whole.pieces) == alone[0]
    kept = [piece for piece in cancelled.pieces if piece.token >= 0]
    assert kept == alone[1][: len(cancelled.result.tokens)]
    assert (stopping.result.text, stopping.result.tokens) == (stopped.text, stopped.tokens)


def test_a_guard_that_fails_during_the_next_pass_ends_only_its_own_reply(load, prompt):
    class Failing:
        seen = 0

        def review(self, token):
            return None

        def advance(self, token, forced):
            self.seen += 1
            if self.seen == 5:
                raise ValueError("a plugin's fault")

    on_card = load(plugins=[card()], backend="card", parallel=2)
    asked = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    failing = on_card.submit(prompt(20, 1), guards={"failing": Failing()}, **asked)
    neighbour = on_card.submit(prompt(20), **asked)
    while on_card.step():
        pass
    assert str(failing.error) == "a plugin's fault"
    assert neighbour.result.tokens == on_card.generate(prompt(20), **asked).tokens


def test_an_unstated_context_shrinks_and_says_so(load, caplog):
    engine = load(plugins=[card(5 * MIB)], backend="auto", ctx_size=None, fit_target=0)
    # 3 MiB holds 24 pages; with the exact window that makes 3,328 tokens.
    assert engine.context_size == 3328
    assert "3328 tokens, not the trained 4096" in caplog.text


def test_an_unstated_context_leaves_the_target_free_and_a_stated_one_need_not(load):
    plugin = card(1029 * MIB)
    assert load(plugins=[plugin], backend="card", ctx_size=None).context_size == 3328
    assert load(plugins=[plugin], backend="card", ctx_size=4096).context_size == 4096
    tight = load(plugins=[card(1000 * MIB)], backend="card", ctx_size=None)
    assert tight.context_size == 2048


@pytest.mark.parametrize(("paged_weights", "share"), [(0, 8), (400 * MIB, 32)])
def test_shared_memory_gives_an_unstated_context_a_modest_share(tiny, paged_weights, share):
    def size(programs, settings):
        pages = Memory(device=programs[0].cache.pages * programs[0].page_bytes())
        return [
            Footprint(Memory(paged_weights), pages, Memory(), Memory(), 1, pageable=paged_weights)
        ]

    registry = Registry.discover([card(size=size, discrete=False)], installed=False)
    settings = registry.settings(model=tiny(context=2**18), fit_target=16)
    mac = registry.backends["card"]
    asked = Blueprint.draw(Sources.open(registry, settings), settings, mac)
    plan = Fitter(asked, Room.elsewhere(mac, 512 * MIB)).fit().plan
    assert plan.kv_cache.total == pytest.approx(512 * MIB / share, rel=0.02)


@pytest.mark.parametrize(
    ("stated", "slots", "context"), [({}, 2, 2**15), ({"parallel": 4}, 4, 8192)]
)
def test_a_server_s_unstated_slots_give_way_to_context(tiny, stated, slots, context):
    def size(programs, settings):
        limits = programs[0].limits
        cache = Memory(device=limits.slots * 100 * MIB + limits.context * 1024)
        return [Footprint(Memory(), cache, Memory(), Memory(), 1)]

    registry = Registry.discover([card(408 * MIB, size=size)], installed=False)
    settings = registry.settings(model=tiny(context=2**15), fit_target=0, **stated)
    settings, backend = settings.replace(parallel=4), registry.backends["card"]
    asked = Blueprint.draw(Sources.open(registry, settings), settings, backend)
    room = attrs.evolve(Room.elsewhere(backend, 1024 * MIB), device=408 * MIB)
    limits = Fitter(asked, room).fit().blueprint.limits
    assert (limits.slots, limits.context) == (slots, context)


def test_a_context_that_fits_once_the_batch_has_shrunk_stays_whole(load, tiny, caplog):
    def size(programs, settings):
        scratch = [Memory(device=program.limits.prefill_rows * MIB) for program in programs]
        return [Footprint(Memory(), Memory(), Memory(), each, MIB) for each in scratch]

    plugin = card(300 * MIB, size=size)
    engine = load(tiny(context=1000), [plugin], backend="card", ctx_size=None)
    assert engine.context_size == 1000
    assert "read 256 tokens at a time" in caplog.text
    assert "not the trained" not in caplog.text


def test_a_run_that_fits_is_negotiated_once(load, strategy):
    (kind,) = strategy(lambda request: None).bee_strategies()
    asked = []
    counted = attrs.evolve(kind, plan=lambda context: asked.append(context) or kind.plan(context))
    load(plugins=[SimpleNamespace(bee_strategies=hookimpl(lambda: [counted]))])
    assert len(asked) == 1


def test_a_stated_context_is_refused_with_settings_that_fit(load):
    plugin = card(5 * MIB)
    advice = r"5.8 MiB of GPU.*5.0 MiB.*--ctx-size 3328.*--cache-type-k q8_0.*--gpu-layers 1"
    with pytest.raises(ConfigError, match=advice):
        load(plugins=[plugin], backend="card", ctx_size=4096)
    assert not plugin.opened
    for remedy in ({"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, {"gpu_layers": 1}):
        assert load(plugins=[plugin], backend="card", ctx_size=4096, **remedy).plan.fits
    assert not load(plugins=[plugin], backend="card", ctx_size=4096, fit=False).plan.fits


def test_refusals_come_before_the_device_opens(load):
    plugin = card()
    with pytest.raises(ConfigError, match=r"q5_0.*card.*q8_0.*--backend cpu"):
        load(plugins=[plugin], backend="card", cache_type_v="q5_0")
    assert not plugin.opened
    with pytest.raises(ConfigError, match=r"weight type F16.*card.*--backend cpu"):
        load(plugins=[card(weight_types=frozenset({"F32"}))], backend="card")
    with pytest.raises(ConfigError, match=r"DeltaRule.*card.*--backend cpu"):
        load("qwen35", [card(ops=CPU.ops - {"DeltaRule"})], backend="card")


def test_a_missing_card_is_refused_by_name_and_passed_over_by_auto(load, caplog):
    with pytest.raises(ConfigError, match=r"card.*no driver"):
        load(plugins=[card(available=False)], backend="card")
    assert (
        load(plugins=[card(available=False)], backend="auto", gpu_layers=9).plan.total.device == 0
    )
    assert "Not using card: no driver" in caplog.text


def test_a_device_named_beside_the_cpu_is_not_ignored_in_silence(load, caplog):
    load(backend="cpu", device="none")
    assert "--device" not in caplog.text
    load(backend="cpu", device="CUDA0")
    assert "--device has no effect with --backend cpu" in caplog.text


def test_auto_leaves_a_faulty_card_for_the_cpu_and_says_so(load, caplog):
    def fail(settings):
        raise DeviceError("The kernel norm gave wrong results.")

    with pytest.raises(DeviceError, match="norm"):
        load(plugins=[card(open=fail)], backend="card")
    assert load(plugins=[card(open=fail)], backend="auto").device.startswith("CPU")
    assert "norm gave wrong results. Using the CPU instead." in caplog.text


@pytest.mark.parametrize("gpu_layers", [1, 2, 3])
def test_a_split_model_computes_the_same(load, oracle, prompt, gpu_layers):
    options = {"cache_type_k": "q4_0", "cache_type_v": "q8_0", "spec_dm_adaptive": False}
    split = {"backend": "card", "gpu_layers": gpu_layers, **options}
    ids, request = prompt(370), {"max_tokens": 40, "temperature": 0}
    logits = load("qwen35", [card()], **split).logits(ids)  # First, so that it measures key scales.
    whole = load("qwen35", **options)
    np.testing.assert_array_equal(logits, whole.logits(ids))
    expected = whole.generate(ids, **request).tokens
    drafters = [oracle([ids + expected], taps=(0, 3)) for _ in range(2)]
    engine = load("qwen35", [card(), drafters[0]], **split)
    assert engine.generate(ids, **request).tokens == expected
    load("qwen35", drafters[1:], **options).generate(ids, **request)
    np.testing.assert_array_equal(*(each.guesser.taps[0][:400] for each in drafters))
    again = engine.generate(ids, **request)
    assert (again.tokens, again.timings["prompt_n"]) == (expected, 1)


def numpy_card(free_bytes=1024 * MIB):
    """A card that can hand over to the host. Each layer's experts take 10 MiB, and the rest 1."""

    def size(programs, settings):
        (program,) = programs
        routed = [op for op in program.ops() if isinstance(op, ops.Experts)]
        slotted = [weight for op in routed if op.slots for weight in mlp_weights(op.experts)]
        cached = sum(weight.nbytes for weight in slotted if weight.shape[0] > 1)
        whole = 10 * sum(not op.slots for op in routed) + len(program.cache_layers())
        weights = Memory(device=whole * MIB + cached)
        return [Footprint(weights, Memory(), Memory(), Memory(), MIB)]

    declared = {name: getattr(REFERENCE, name) for name in ("ops", "features", "open")}
    return card(free_bytes, codecs=(), size=size, **declared)


@pytest.mark.parametrize(
    ("placement", "experts_on_card"),
    [
        ({"cpu_moe": True}, 0),
        ({"n_cpu_moe": 1}, 3),
        ({"n_cpu_moe": 3, "gpu_layers": 2}, 1),
        ({"n_cpu_moe": 3, "gpu_layers": 2, "op_offload": False, "moe_cache_mib": 1}, 1),
        ({"cpu_moe": True, "moe_cache_mib": 1}, 0),
        ({"override_tensor": [r"blk\.[12]\.ffn_.*_exps=CPU,attn_output|^output=CPU"]}, 2),
        ({"cpu_moe": True, "override_tensor": [r"blk\.2\.=GPU"]}, 1),
    ],
)
def test_every_placement_computes_the_same(load, oracle, prompt, placement, experts_on_card):
    ids, request = prompt(40), {"max_tokens": 12, "temperature": 0}
    whole = load("qwen35moe")
    expected = whole.generate(ids, **request).tokens
    drafter = oracle([ids + expected], taps=(0, 3))
    placed = load("qwen35moe", [numpy_card(), drafter], backend="card", **placement)
    assert placed.plan.weights.device // (10 * MIB) == experts_on_card
    np.testing.assert_allclose(placed.logits(ids), whole.logits(ids), atol=0.02)
    assert placed.generate(ids, **request).tokens == expected


def test_a_model_too_large_for_the_card_is_placed_dense_parts_first(load, caplog):
    options = {"backend": "card", "ctx_size": None, "fit_target": 2}
    engine = load("qwen35moe", [numpy_card(24 * MIB)], **options)
    assert (engine.settings["n_cpu_moe"], engine.settings["gpu_layers"]) == (2, "auto")
    assert "experts of 2 of 4 layers run on the CPU" in caplog.text
    assert (
        load(plugins=[numpy_card(MIB)], **options | {"fit_target": 0}).settings["gpu_layers"] == 1
    )
    assert "--gpu-layers 1" in caplog.text


def test_layers_left_to_the_cpu_keep_their_cache_on_a_card_that_has_room(load, caplog):
    def cache_layers_on_card(free_mib, **options):
        options |= {"backend": "card", "gpu_layers": 1, "fit_target": 0}
        return load(plugins=[numpy_card(free_mib * MIB)], **options).plan.weights.device // MIB

    assert cache_layers_on_card(2) == 2
    assert cache_layers_on_card(2, op_offload=False) == 1
    assert "prefill there" not in caplog.text
    assert cache_layers_on_card(1) == 1
    assert "prefill there" in caplog.text


def test_the_expert_cache_comes_to_hold_what_is_used_and_the_logits_stay(load, tiny, caplog):
    path, ids = tiny("qwen35moe", experts=16), [40] * 8
    request = {"max_tokens": 40, "temperature": 0, "logit_bias": {40: 100}, "top_logprobs": 3}
    engine = load(path, [numpy_card()], backend="card", cpu_moe=True, moe_cache_mib=2)
    assert "seed's text now depends" in caplog.text
    cache, rates = engine._scheduler().target.runner.expert_cache, []
    for _ in range(2):
        cache.hits = cache.lookups = 0
        got = [piece.logprob for piece in engine.stream(ids, **request)]
        rates.append(cache.hits / cache.lookups)
    wanted = [piece.logprob for piece in load(path).stream(ids, **request)]
    np.testing.assert_allclose(got, wanted, atol=0.02)
    assert rates[1] > max(rates[0], 0.95)


def test_an_automatic_expert_cache_takes_what_the_plan_leaves(load, tiny, caplog):
    options = {"backend": "card", "cpu_moe": True, "moe_cache_mib": "auto", "fit_target": 1}
    plan = load(tiny("qwen35moe", experts=16), [numpy_card(4 * MIB)], **options).plan
    assert 2 * MIB < plan.total.device <= 3 * MIB
    load(moe_cache_mib=100)
    assert "--moe-cache-mib has no effect" in caplog.text


def test_streamed_experts_are_packed_as_well_only_where_the_plan_holds_both(load, tiny):
    path = tiny("qwen35moe", experts=16)
    options = {"backend": "card", "cpu_moe": True, "fit_target": 0, "cache_ram": 0}
    both = load(path, [numpy_card()], **options).plan
    tight = load(path, [numpy_card()], max_memory=f"{both.total.host // MIB}M", **options).plan
    experts = sum(w.nbytes for name, w in open_gguf(path).weights.items() if "_exps" in name)
    assert both.weights.host - tight.weights.host == experts
    assert tight.experts_in_place and not both.experts_in_place


@pytest.mark.parametrize("rule", ["exps", "exps=CUDA1", "(=CPU"])
def test_a_bad_override_is_refused(load, rule):
    with pytest.raises(ConfigError, match=r"override.tensor.*expected"):
        load(override_tensor=[rule])


def test_container_limits_are_read_from_every_level(tmp_path):
    files = {"a/memory.max": "800", "a/b/memory.max": "max", "memory/c/memory.limit_in_bytes": "70"}
    for name, text in {**files, "membership": "0::/a/b\n4:memory:/c\n3:cpu:/d\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * (name != "membership"))
    assert memory_limits(tmp_path, tmp_path / "membership") == [800, 70]
