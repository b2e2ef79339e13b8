"""Towers against transformers' recorded results, and each backend against the reference."""

import types
from pathlib import Path

import numpy as np
import pytest
from bee_vision.images import read_image
from bee_vision.projector import Projector
from bee_vision.qwen import Qwen
from bee_vision.tower import Tower
from PIL import Image, ImageDraw, ImageFont

from bee_core import Engine
from bee_core.contracts.media import MediaContext
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.registry import Registry

GPUS = [pytest.param("cuda", marks=pytest.mark.cuda), "metal"]
# GPUs may round the inputs of a product to 8 or 16 bits.
TOLERANCE = {"reference": 0.02, "cpu": 0.02, "cuda": 0.05, "metal": 0.05}


def available(name):
    registry = Registry.discover()
    if name in ("cpu", "reference"):
        return name
    if name not in registry.backends:
        pytest.skip(f"the {name} backend is not installed")
    if not (probe := registry.backends[name].probe(registry.settings())).available:
        pytest.skip(probe.description)
    return name


@pytest.fixture(scope="module")
def golden(shared):
    folder = shared / "fixtures"
    return types.SimpleNamespace(folder=folder, **np.load(folder / "qwen35-vision.npz"))


@pytest.mark.parametrize(("name", "prefix"), [("image", ""), ("image-resize", "resize_")])
def test_qwen_pixels(golden, name, prefix):
    context = MediaContext(Registry.discover().settings(), None, None)
    family = Qwen(Projector(open_gguf(golden.folder / "qwen35-mmproj.gguf")), context)
    image = read_image((golden.folder / f"{name}.png").read_bytes(), family)
    assert [1, image.height // 16, image.width // 16] == vars(golden)[f"{prefix}grid_thw"].tolist()
    patches = Tower(family, None).patches(np.asarray(image)).reshape(-1, 3, 1, 256)
    both_frames = patches.repeat(2, axis=2).reshape(len(patches), -1)
    np.testing.assert_allclose(both_frames, vars(golden)[f"{prefix}pixel_values"], atol=1e-6)


@pytest.mark.parametrize("backend", ["reference", "cpu", *GPUS])
def test_qwen_prompt_embeddings_and_logits(golden, load, ask, backend):
    files = {"model": golden.folder / "qwen35.gguf", "mmproj": golden.folder / "qwen35-mmproj.gguf"}
    with load(**files, backend=available(backend), ctx_size=256) as engine:
        prompt = engine.prepare(ask("Look: ", golden.folder / "image.png", "What is in it?"))
        [pad] = engine.tokenize("<|image_pad|>")
        assert np.where(prompt.tokens < 0, pad, prompt.tokens).tolist() == golden.tokens.tolist()
        assert prompt.coordinates.T.tolist() == golden.positions.tolist()
        embeddings, tolerance = prompt.embeddings(0, len(prompt)), TOLERANCE[backend]
        np.testing.assert_allclose(embeddings, golden.image_embeds, atol=tolerance / 4)
        np.testing.assert_allclose(engine.logits(prompt), golden.logits, atol=tolerance)


@pytest.mark.parametrize("backend", ["cpu", *GPUS])
@pytest.mark.parametrize("name", ["text", "wide", "one tile", "sliver", "chat"])
def test_smolvlm_tokens_and_logits(smol, load, name, backend):
    recorded = np.load(Path(__file__).with_name("smol_case.npz"))
    span, messages = smol.CASES[name]
    most = 4 if span == 1 else -1  # Four tokens a tile.
    options = {"mmproj": smol.projector, "backend": available(backend), "image_max_tokens": most}
    with load(smol.model, **options) as engine:
        prompt, [pad] = engine.prepare(messages), engine.tokenize("<image>")
        tokens = np.where(prompt.tokens < 0, pad, prompt.tokens)
        assert tokens.tolist() == recorded[f"{name} tokens"].tolist()
        logits = engine.logits(prompt)[:, :16]
    np.testing.assert_allclose(logits, recorded[f"{name} logits"], atol=TOLERANCE[backend])


@pytest.mark.parametrize("backend", ["cpu", *GPUS])
@pytest.mark.parametrize("stored", ["F16", "BF16", "F32", "Q8_0"])
def test_backends_match_the_reference(load, projector, embed, noise, backend, stored):
    available(backend)
    path, found = projector(stored=stored), []
    for name in (backend, "reference"):
        with load(mmproj=path, backend=name) as engine:
            # The largest first: a later image must see nothing that it left in the cache.
            sizes = [(256, 256), (96, 160)]
            found.append(np.concatenate([embed(engine, noise(*size)) for size in sizes]))
    np.testing.assert_allclose(*found, atol=0.05)


def test_early_files_with_swapped_names(load, projector, engine, embed, noise):
    def swapped(tensors):
        pairs = [(name, name.replace("_up", "_down")) for name in tensors if "ffn_up" in name]
        return {a: tensors[b] for pair in pairs for a, b in (pair, pair[::-1])}

    with load(mmproj=projector(edit=swapped)) as early:
        assert np.array_equal(embed(early, noise(96, 96)), embed(engine, noise(96, 96)))


@pytest.mark.slow
def test_real_smolvlm_reads_a_word_and_names_a_colour(ask, saved):
    sign = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(sign).text((320, 240), "HONEY", "black", ImageFont.load_default(128), "mm")
    disc = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(disc).circle((320, 240), 180, "green")
    questions = [(sign, "What word is written?"), (disc, "What colour is the circle?")]
    repository = "HuggingFaceTB/SmolVLM-256M-Instruct:F16"
    with Engine.load(hf_repo=repository, image_max_tokens=64, temperature=0, max_tokens=12) as real:
        answers = [real.generate(ask(saved(image), words)).text for image, words in questions]
    assert "honey" in answers[0].lower()
    assert "green" in answers[1].lower()
