"""Tiny random language models and projectors, and images to show them."""

import functools
import io
import itertools
import runpy
import types
from pathlib import Path

import gguf
import numpy as np
import pytest
from bee_vision.convert import convert
from PIL import Image

from bee_core import Engine
from bee_core.loading.convert import convert as convert_model
from bee_core.testing import reference
from bee_core.testing.tiny_models import tiny_file, write_tiny_model

# Qwen's own head size, and an MLP that is, like its 4304, a multiple of 16 only.
WIDTH, HEADS, HIDDEN, PATCH, LAYERS = 144, 2, 208, 16, 2
TARGET_WIDTH = 128


@pytest.fixture(scope="session")
def fresh_path(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("vision"), itertools.count()
    return lambda: folder / f"{next(numbers)}.gguf"


@pytest.fixture(scope="session")
def target(fresh_path):
    """A model with Qwen's vision markers. It speaks four letters, so drafts are often right."""

    @functools.cache
    def write(architecture="qwen35", layers=None):
        keys = tiny_file().metadata
        tokens = [*keys["tokenizer.ggml.tokens"], "<|vision_start|>", "<|vision_end|>"]
        kinds = np.append(keys["tokenizer.ggml.token_type"], [gguf.TokenType.CONTROL] * 2)
        head = np.zeros((len(tokens), TARGET_WIDTH), np.float32)
        pair = np.random.default_rng(0).normal(0, 0.35, (2, TARGET_WIDTH))
        head[ord("a") : ord("e")] = np.concatenate([pair, -pair])
        return write_tiny_model(
            fresh_path(),
            architecture,
            vocabulary=len(tokens),
            layers=layers,
            delta_dim=32,
            context=1024,
            metadata={"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds},
            tensors={"output.weight": head},
        )

    return write


def qwen_tensors():
    shapes = {"v.patch_embd": (WIDTH, 3, PATCH, PATCH), "v.post_ln": (WIDTH,)}
    shapes |= {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (TARGET_WIDTH, 4 * WIDTH)}
    layer = {"ln1": (WIDTH,), "attn_qkv": (3 * WIDTH, WIDTH), "attn_out": (WIDTH, WIDTH)}
    layer |= {"ln2": (WIDTH,), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    shapes |= {f"v.blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        tensors[f"{name}.weight"] = 1 + values / 5 if len(shape) == 1 else values.astype(np.float16)
        tensors[f"{name}.bias"] = rng.normal(0, 0.2, shape[0]).astype(np.float32)
    tensors["v.patch_embd.weight.1"] = tensors["v.patch_embd.weight"][::-1].copy()
    return tensors | {"v.position_embd.weight": rng.normal(0, 1, (36, WIDTH)).astype(np.float32)}


@pytest.fixture(scope="session")
def projector(fresh_path):
    """Writes a Qwen projector. `edit` changes its tensors; `stored` is its matrices' type."""

    def write(keys=None, edit=lambda tensors: {}, stored="F16"):
        path, tensors = fresh_path(), qwen_tensors()
        writer = gguf.GGUFWriter(path, "clip")
        sizes = {"embedding_length": WIDTH, "block_count": LAYERS, "attention.head_count": HEADS}
        sizes |= {"patch_size": PATCH, "image_size": 6 * PATCH, "spatial_merge_size": 2}
        sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        sizes |= {"attention.layer_norm_epsilon": 1e-6}
        usual = {f"vision.{key}": value for key, value in sizes.items()}
        usual |= {"has_vision_encoder": True, "projector_type": "qwen3vl_merger"}
        for key, value in (usual | (keys or {})).items():
            if value is not None:
                writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
        kind = gguf.GGMLQuantizationType[stored]
        for name, values in (tensors | edit(tensors)).items():
            if values is None:
                continue
            if values.dtype == np.float16 and not values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                writer.add_tensor(name, gguf.quantize(values.astype("f4"), kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


@pytest.fixture(scope="session")
def load(target, projector):
    """An engine, by default the tiny Qwen with its projector on one CPU thread."""
    usual = {"mmproj": projector(), "backend": "cpu", "threads": 1, "image_max_tokens": 64}
    return lambda model=None, **options: Engine.load(
        model or target(), plugins=[reference], **(usual | options)
    )


@pytest.fixture(scope="module")
def engine(load):
    with load() as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The contents of smol_case.py, with its checkpoint's `folder`, `model` and `projector`."""
    case = types.SimpleNamespace(**runpy.run_path(Path(__file__).with_name("smol_case.py")))
    case.folder = case.write_checkpoint(tmp_path_factory.mktemp("smol"))
    converted = tmp_path_factory.mktemp("converted")
    case.model, case.projector = converted / "model.gguf", converted / "mmproj.gguf"
    convert_model(case.folder, case.model, "F16")
    convert(case.folder, case.projector, "tiny")
    return case


@pytest.fixture(scope="session")
def saved():
    """An image's bytes in some format."""

    def save(image, kind="PNG", **options):
        file = io.BytesIO()
        image.save(file, kind, **options)
        return file.getvalue()

    return save


@pytest.fixture(scope="session")
def noise(saved):
    def make(width, height, seed=0):
        rng = np.random.default_rng(seed)
        return saved(Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)))

    return make


@pytest.fixture(scope="session")
def ask():
    """A user's message of strings and images, as a conversation."""

    def part(item):
        kind = "text" if isinstance(item, str) else "image"
        return {"type": kind, kind: item}

    return lambda *items: [{"role": "user", "content": [part(item) for item in items]}]


@pytest.fixture(scope="session")
def embed(ask):
    def rows(engine, image):
        prompt = engine.prepare(ask(image))
        return prompt.embeddings(0, len(prompt))

    return rows
