"""Images beside the rest of the engine: token limits, the prompt cache and speculation."""

import io

import numpy as np
import pytest
from bee_vision import tower
from bee_vision.tower import Tower
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from bee_core.loading.gguf_file import open_gguf
from bee_core.planning.sources import Sources
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import describe

GREEDY = {"temperature": 0, "max_tokens": 6}
sides = st.integers(1, 40) | st.integers(1, 900)


def embedded(prompt):
    return int((prompt.tokens < 0).sum())


@pytest.fixture(scope="module")
def narrow(load):
    with load(image_min_tokens=20, image_max_tokens=24) as loaded:
        yield loaded


@given(sides, sides)
@example(1, 1)
@example(100_000, 1)
@example(3, 20_000)
def test_any_shape_stays_within_the_limits(engine, narrow, ask, saved, width, height):
    messages = ask(saved(Image.new("L", (width, height))))
    assert 8 <= embedded(engine.prepare(messages)) <= 64
    assert 12 <= embedded(narrow.prepare(messages)) <= 24  # Whole cells may not allow 20.


@pytest.mark.parametrize("size", [(1, 1), (5000, 2), (2, 5000)])
def test_odd_shapes_are_answered(engine, ask, noise, size):
    assert len(engine.generate(ask(noise(*size), "?"), **GREEDY).tokens) == 6


def test_a_minimum_alone_raises_the_maximum(load, ask, noise):
    with load(image_min_tokens=1024, image_max_tokens=-1) as engine:
        assert 1024 <= embedded(engine.prepare(ask(noise(70, 50)))) < 1100


@pytest.mark.parametrize(
    ("least", "most", "tiles"), [(-1, -1, 7), (-1, 27, 3), (-1, 4, 1), (33, -1, 9), (999, -1, 19)]
)
def test_limits_choose_smolvlm_tiles(smol, load, ask, noise, least, most, tiles):
    with load(
        smol.model, mmproj=smol.projector, image_min_tokens=least, image_max_tokens=most
    ) as e:
        assert embedded(e.prepare(ask(noise(100, 50)))) == 4 * tiles


@pytest.fixture
def passes(monkeypatch):
    """Grows by one with each pass through a tower."""
    seen, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *given: seen.append(1) or encode(*given))
    return seen


def test_an_image_is_reused_by_its_content(load, ask, noise, saved, passes):
    png = noise(256, 256)
    with load() as engine:
        first = engine.generate(ask(png, "What?"), **GREEDY)
        again = engine.generate(ask(saved(Image.open(io.BytesIO(png)), "BMP"), "What?"), **GREEDY)
        assert engine.generate(ask(png, "Why?"), **GREEDY).timings["cache_n"] > 64
        engine.generate(ask("A new question about ", png), **GREEDY)
    assert again.tokens == first.tokens
    assert again.timings["cache_n"] > 64
    assert len(passes) == 1


def test_images_of_one_size_never_share_an_entry(load, ask, saved):
    image = Image.new("RGB", (256, 256), "grey")
    one = saved(image)
    image.putpixel((255, 255), (0, 0, 0))
    with load() as engine:
        engine.generate(ask(one, "What?"), **GREEDY)
        assert engine.generate(ask(saved(image), "What?"), **GREEDY).timings["cache_n"] <= 7
        assert engine.generate(ask(one, "What?"), **GREEDY).timings["cache_n"] > 64


def test_a_chat_of_many_images_encodes_each_once(load, ask, noise, passes):
    messages = []
    with load(ubatch_size=50) as engine:
        for seed in range(3):
            messages += ask(noise(256, 192, seed), "and", noise(96, 224, seed), "?")
            reply = engine.generate(messages, **GREEDY)
            messages.append({"role": "assistant", "content": reply.text})
        assert len(passes) == 6
        assert engine.generate(messages[:-1], cache_prompt=False, **GREEDY).tokens == reply.tokens


def test_equal_tiles_are_encoded_once(smol, load, embed, saved, passes):
    with load(smol.model, mmproj=smol.projector) as engine:
        assert len(embed(engine, saved(Image.new("RGB", (50, 50), "red")))) == 40
    assert len(passes) == 1


def test_parallel_requests_keep_their_own_images(load, engine, ask, noise):
    chats = [ask(noise(256, 256, seed), "?") for seed in range(3)]
    with load(parallel=3, ubatch_size=20) as busy:
        streams = [busy.stream(chat, temperature=0, max_tokens=20) for chat in chats]
        replies = [stream.result.text for stream in streams]
    assert replies == [engine.generate(chat, temperature=0, max_tokens=20).text for chat in chats]
    assert len(set(replies)) == 3


def test_the_reply_goes_on_from_the_image_s_positions(engine, ask, noise):
    messages = ask(noise(256, 128), "What?")
    reply = engine.generate(messages, temperature=0, max_tokens=40)
    prompt = engine.prepare(messages)
    [(first, picture)] = prompt.pictures
    after = [*prompt.tokens[first + len(picture.tokens) :], *reply.tokens]
    whole = type(prompt).join([prompt.tokens[:first], picture, after])
    assert engine.logits(whole)[len(prompt) - 1 : -1].argmax(1).tolist() == list(reply.tokens)


def test_typing_the_template_s_image_text_is_not_an_image(smol, load, ask, noise):
    with load(smol.model, mmproj=smol.projector, image_max_tokens=4) as engine:
        assert len(engine.prepare(ask("<image>", noise(8, 8), "<image>")).pictures) == 1


@pytest.fixture(scope="module")
def dflash(fresh_path, target):
    blueprint = pytest.importorskip("bee_spec_dflash.train.blueprint")
    file = blueprint.blank(describe(open_gguf(target("qwen3", layers=4))), 2, 8, None, seed=0)
    path = fresh_path()
    blueprint.write(path, file, {name: w.floats() for name, w in file.weights.items()}, "q8_0")
    return path


@pytest.mark.parametrize("cache", ["f16", "turbo3"])
@pytest.mark.parametrize("strategies", ["copyspec", "draft", "dflash", "dflash,ddtree"])
def test_speculation_drafts_and_keeps_the_text(load, ask, noise, target, dflash, strategies, cache):
    for plugin in ("spec_copyspec", "spec_ddtree", "kvquant_turbo"):
        pytest.importorskip(f"bee_{plugin}")
    letters = "".join(np.random.default_rng(0).choice(list("abcd"), 120))
    # The first image lies in a sealed page by the time of the reply.
    messages = ask(noise(256, 192), letters, noise(160, 96))
    common = {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 32, "max_tokens": 90}
    drafting = {"spec_type": strategies, "spec_dm_controller": "fixed", "spec_draft_n_max": 4}
    drafting["spec_draft_model"] = {"copyspec": None, "draft": target()}.get(strategies, dflash)
    with load(**common) as plain, load(**common, **drafting) as fast:
        for sampling in ({"temperature": 0}, {"temperature": 1, "seed": 1, "repeat_penalty": 1.2}):
            result = fast.generate(messages, **sampling)
            assert result.tokens == plain.generate(messages, **sampling).tokens
            assert result.timings["draft_n_accepted"] > 0


def test_replies_advance_while_images_are_encoded(load, ask, noise):
    questions = [ask(noise(96, 64, seed), "What?") for seed in range(2)]
    with load() as alone:
        expected = [alone.generate(each, **GREEDY).tokens for each in questions]
    with load(parallel=3) as engine:
        reply = engine.submit("Hi", max_tokens=200)
        engine.step()
        seeing, before = (
            [engine.submit(each, **GREEDY) for each in questions],
            reply.counters.predicted,
        )
        while not any(each.counters.evaluated for each in seeing):
            engine.step()
        assert reply.counters.predicted - before >= 4  # A token for each half of a layer.
        while engine.step():
            pass
    assert [each.result.tokens for each in seeing] == expected


def test_the_whole_tower_of_a_card_equals_its_parts(load, embed, noise, monkeypatch):
    with load() as engine:
        in_parts = embed(engine, noise(96, 64))
    monkeypatch.setattr(tower, "HostRows", type("RowsOfNoBackend", (tower.HostRows,), {}))
    with load() as engine:
        assert np.array_equal(embed(engine, noise(96, 64)), in_parts)


def test_a_card_keeps_one_input_for_all_of_the_towers_parts(target, projector, monkeypatch):
    pytest.importorskip("bee_backend_cuda")
    registry = Registry.discover()
    settings = registry.settings(model=target(), mmproj=projector())
    in_parts = Sources.open(registry, settings).media.program
    monkeypatch.setattr(tower, "_parts", lambda graph: {})
    whole = Sources.open(registry, settings).media.program
    more, less = (registry.backends["cuda"].size([each], settings)[0] for each in (in_parts, whole))
    stream = 4 * whole.limits.prefill_rows * whole.graphs["tower"].result.width
    assert more.total.device - less.total.device < 2 * stream
