import attrs
import numpy as np
import pytest

from bee_core import Engine
from bee_core.contracts.errors import ConfigError
from bee_core.contracts.ops import Attention, Graph
from bee_core.planning import assembly
from bee_core.planning.blueprint import Blueprint
from bee_core.planning.fitting import Fitter
from bee_core.planning.memory_plan import MemoryPlan, Room
from bee_core.planning.sources import Sources
from bee_core.plugins import hints
from bee_core.testing.driver import installed
from bee_core.testing.tiny_models import tiny_file, write_tiny_model

AUTO = {"cache_type_k": "auto", "cache_type_v": "auto"}
TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()
ENDLESS = Room(float("inf"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf")


def draw(model, **options):
    settings = installed().settings(model=model, threads=1, **options)
    sources = Sources.open(installed(), settings)
    return Blueprint.draw(sources, settings, installed().backends["cpu"])


def bits(blueprint):
    program = blueprint.program
    return 8 * program.page_bytes() / sum(2 * 128 * op.k.width for op in program.cache_layers())


def loaded(model, **options):
    settings = installed().settings(model=model, threads=1, **AUTO, **options)
    parts = assembly.Assembly.load(installed(), settings)
    parts.resources.close()
    return parts.fitted


@pytest.mark.parametrize("budget", [3.4, 4.5, 5, 6.5, 9, 16])
def test_a_mixture_spends_most_of_its_budget_and_no_more(model, budget):
    assert 0.75 * budget < bits(draw(model, **AUTO, cache_bits=budget)) <= budget


def test_a_named_side_keeps_its_type(model):
    types = draw(model, cache_type_k="q8_0", cache_type_v="auto", cache_bits=5).cache_types
    assert {name for (_, side), name in types.items() if side == 0} == {"q8_0"}
    assert not {name for (_, side), name in types.items() if side == 1} & {"q8_0", "auto"}


def test_a_budget_without_auto_is_refused(model):
    with pytest.raises(ConfigError, match="-ctk auto"):
        draw(model, cache_bits=4)


@pytest.mark.parametrize("budget", [3, 4.25, 7, 16])
def test_fitting_takes_the_best_mixture_that_memory_holds(model, budget):
    asked = draw(model, **AUTO, ctx_size=65536, fit_target=0, cache_ram=0)
    known = asked.redraw(cache_bits=budget)
    fitted = Fitter(asked, Room(MemoryPlan.of(known, ENDLESS).host_bytes)).fit()
    assert fitted.plan.fits
    assert fitted.blueprint.limits.context == 65536
    assert bits(fitted.blueprint) == bits(known)
    assert f"--cache-bits {fitted.blueprint.settings['cache_bits']:g}" in fitted.mixture_note


@pytest.mark.parametrize("quiet", [0, 1])
def test_a_layer_that_adds_little_gets_the_fewest_bits(tmp_path, quiet):
    name = f"blk.{quiet}.attn_output.weight"
    tensors = {name: tiny_file("llama").weights[name].floats() / 100}
    model = write_tiny_model(tmp_path / "quiet.gguf", "llama", tensors=tensors)
    fitted = loaded(model, cache_bits=5)
    errors = {place: hints.MIXED_CACHES[n] for place, n in fitted.blueprint.cache_types.items()}
    assert all(errors[quiet, side] > errors[1 - quiet, side] for side in (0, 1))
    assert MemoryPlan.of(fitted.blueprint, ENDLESS).kv_cache == fitted.plan.kv_cache


def test_each_start_takes_the_same_mixture(model, cache):
    first = loaded(model, cache_bits=5).blueprint.cache_types
    (entry,) = (cache / "sensitivities").iterdir()
    written = entry.stat().st_mtime_ns
    assert loaded(model, cache_bits=5).blueprint.cache_types == first
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(b"damaged")
    assert loaded(model, cache_bits=5).blueprint.cache_types == first


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_more_bits_come_closer_to_f16(tmp_path, architecture):
    model, logits = write_tiny_model(tmp_path / "tiny.gguf", architecture), []
    for options in ({}, *(AUTO | {"cache_bits": budget} for budget in (3.4, 5.5, 16))):
        with Engine.load(model, threads=1, kv_tail_tokens=0, **options) as engine:
            logits.append(engine.logits(TOKENS))
    coarse, fine, exact = (np.square(each - logits[0]).mean() for each in logits[1:])
    assert coarse > fine > exact == 0


def test_the_errors_of_mixed_types_are_those_of_their_references():
    page = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float16).astype(np.float32)
    for name in hints.MIXED_CACHES.keys() & installed().codecs.keys():
        form = installed().codecs[name].format(128)
        error = np.square(form.decode(form.encode(page, 0)) - page).mean()
        assert error == pytest.approx(hints.MIXED_CACHES[name], rel=0.15), name


@pytest.mark.parametrize(
    ("value", "tail"), [("auto", 1024), (64, 64), ("512,256", 512), ("full=0,swa=auto", 1024)]
)
def test_beellamas_tails(model, value, tail):
    assert draw(model, kv_tail_tokens=value).program.cache.tail == tail


@pytest.mark.parametrize("value", ["", "full=", "other=3", "1,-1", 1.5])
def test_a_bad_tail_is_refused(value):
    with pytest.raises(ConfigError, match=r"kv.tail.tokens"):
        installed().settings(kv_tail_tokens=value)


@pytest.fixture
def first_layer_slides(monkeypatch):
    llama = installed().architectures["llama"]

    def describe(file, settings):
        model = llama.describe(file, settings)
        ops = [
            attrs.evolve(op, window=200) if isinstance(op, Attention) and op.layer == 0 else op
            for op in model.graph.ops
        ]
        return attrs.evolve(model, graph=Graph(tuple(ops), model.graph.result))

    monkeypatch.setitem(installed().architectures, "llama", attrs.evolve(llama, describe=describe))


def test_sliding_layers_take_their_own_types(model, first_layer_slides):
    groups = draw(model, cache_type_k="q8_0", cache_type_v_swa="q4_0").program.cache_groups()
    found = {group.layers: (group.keys.codec, group.values.codec) for group in groups}
    assert found == {(0,): ("q8_0", "q4_0"), (1,): ("q8_0", "f16")}


def test_sliding_layers_are_not_exchanged_with_full_ones(model, first_layer_slides):
    options = {"cache_bits": 5, "ctx_size": 8192}
    assert loaded(model, **options).blueprint.cache_types == (
        draw(model, **AUTO, **options).cache_types
    )


def test_beellamas_own_types_name_their_stand_in(model):
    with pytest.raises(ConfigError, match="width is kvarn6"):
        draw(model, cache_type_k_swa="q6_1")
