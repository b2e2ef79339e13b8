"""Qwen3-VL and Gemma 4, whose images change how the language model runs."""

import types

import attrs
import numpy as np
import pytest
from bee_vision.gemma4 import Gemma4
from bee_vision.images import read_image
from bee_vision.projector import Projector

from bee_core import ModelError, RequestError
from bee_core.contracts.media import MediaContext
from bee_core.loading.gguf_file import open_gguf
from bee_core.planning import blueprint
from bee_core.plugins.registry import Registry

PLACEHOLDERS = {"qwen3vl": "<|image_pad|>", "gemma4-vl": "<|image|>"}
TOLERANCE = 0.02  # Through the projector.
QUESTION = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture
def family(shared, load, ask):
    def open_family(name):
        folder = shared / "fixtures/families"
        case = types.SimpleNamespace(**np.load(folder / f"{name}.npz"))
        case.model, case.mmproj = folder / f"{name}.gguf", folder / f"{name}-mmproj.gguf"
        case.image = shared / "fixtures/image.png"
        case.chat = ask("Look: ", case.image, "What is in it?")
        usual = {"mmproj": case.mmproj, "image_max_tokens": 70, "ctx_size": 512}
        usual["reasoning"] = "off" if name == "gemma4-vl" else "on"  # As each was recorded.
        case.load = lambda **options: load(case.model, **usual | options)
        return case

    return open_family


@pytest.mark.parametrize("name", PLACEHOLDERS)
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cpu"},
        {"backend": "reference", "gpu_layers": 2},
    ],
    ids=str,
)
def test_prompt_embeddings_and_logits(family, monkeypatch, name, options):
    monkeypatch.setattr(blueprint, "HOST_LOGIT_ROWS", 128)  # Room for all of an image's.
    case = family(name)
    with case.load(**options) as engine:
        prompt = engine.prepare(case.chat)
        [pad] = engine.tokenize(PLACEHOLDERS[name], add_special=False)
        assert np.where(prompt.tokens < 0, pad, prompt.tokens).tolist() == case.tokens.tolist()
        vectors = np.hstack([case.image_embeds, *getattr(case, "deepstack_embeds", ())])
        np.testing.assert_allclose(prompt.embeddings(0, len(prompt)), vectors, atol=TOLERANCE / 2)
        np.testing.assert_allclose(engine.logits(prompt), case.logits, atol=TOLERANCE, rtol=0)
        text = engine.logits(case.text_tokens.tolist())
    np.testing.assert_allclose(text, case.text_logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_other_replies_and_checkpoints_leave_the_answer_alone(family, ask, name):
    case = family(name)
    chat = ask("Look at this. " * 6, case.image, "What is in it?")
    with case.load() as engine:
        alone = engine.generate(chat, **QUESTION).tokens
    with case.load(parallel=2, checkpoint_every_n_tokens=16) as engine:
        other = engine.submit("Hello", **QUESTION | {"max_tokens": 200})
        engine.step()
        beside = engine.generate(chat, **QUESTION)
        other.cancel()
        again = engine.generate(chat, **QUESTION)
    assert beside.tokens == again.tokens == alone
    assert again.timings["cache_n"] > 0


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_batches_smaller_than_the_image_give_the_same_logits(family, name):
    case = family(name)
    with case.load(ubatch_size=7) as engine:
        logits = engine.logits(case.chat, first=len(case.tokens) - 12)
    np.testing.assert_allclose(logits, case.logits[-12:], atol=TOLERANCE, rtol=0)


def test_gemmas_image_is_too_long_to_score(family):
    case = family("gemma4-vl")
    with case.load() as engine, pytest.raises(RequestError, match="from row 71 on"):
        engine.logits(case.chat)


def gemma(case, **keys):
    file = open_gguf(case.model)
    target = types.SimpleNamespace(file=attrs.evolve(file, metadata=file.metadata | keys))
    context = MediaContext(Registry.discover().settings(image_max_tokens=70), target, None)
    return Gemma4(Projector(open_gguf(case.mmproj)), context)


def test_gemma_resizes_as_transformers_does(family, noise):
    case = family("gemma4-vl")
    assert np.array_equal(read_image(case.image.read_bytes(), gemma(case)), case.resized)
    # A sliver keeps one token across, and stays within the 64 positions of this file's table.
    assert read_image(noise(3000, 2), gemma(case)).size == (21 * 48, 48)


def test_the_small_gemmas_read_an_image_in_order(family):
    case = family("gemma4-vl")
    assert gemma(case).whole
    assert not gemma(case, **{"gemma4.embedding_length_per_layer_input": 256}).whole


def test_a_projector_needs_as_many_deepstack_layers_as_its_model(family, shared):
    with pytest.raises(ModelError, match=r"0 DeepStack layers.*takes 3"):
        family("qwen3vl").load(mmproj=shared / "fixtures/qwen35-mmproj.gguf")
