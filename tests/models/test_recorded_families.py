"""Every family against a recording of transformers, on weights that any clone can make.

Families that Bee converts go through its converter. The others are laid out here as llama.cpp's
converter lays them out.
"""

import contextlib
import itertools
import json
import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import attrs
import gguf
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from bee_core import Engine, ModelError
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.loading.convert import convert
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.testing.driver import drive, installed
from bee_core.testing.tiny_models import tiny_file

cases = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("family_cases.py"))))
RECORDED = dict(np.load(cases.RECORDING))
TOLERANCE = 0.02  # On logits of deviation 2.5; only the float16 cache differs.
CONVERTED = ("qwen3", "qwen35", "qwen35moe", "smollm3")

YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 32,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
GEMMA4 = {
    "attention.key_length": 128,
    "attention.key_length_swa": 64,
    "attention.sliding_window": 24,
    "attention.sliding_window_pattern": np.array([True, False] * 2),
    "final_logit_softcapping": 10.0,
    "rope.freq_base": 1e6,
}
HEADERS = {
    "qwen3moe": EXPERTS,
    "qwen3vl": {"rope.dimension_sections": np.array([12, 10, 10, 0]), "n_deepstack_layers": 1},
    "mistral3": YARN
    | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.25},
    "phi3": {
        "attention.sliding_window": 40,
        "rope.dimension_count": 48,
        "rope.scaling.original_context_length": 64,
        "rope.scaling.attn_factor": math.sqrt(1 + math.log(512 / 64) / math.log(64)),
    },
    "granite": {
        "embedding_scale": 3.0,
        "residual_scale": 0.75,
        "attention.scale": 0.1875,
        "logit_scale": 1.5,
    },
    "glm4moe": EXPERTS
    | {"rope.dimension_count": 32, "leading_dense_block_count": 1}
    | {"expert_shared_count": 2, "expert_weights_scale": 2.5},
    "gpt-oss": YARN | EXPERTS | {"expert_feed_forward_length": 96, "attention.sliding_window": 24},
    "gemma3": {"attention.sliding_window": 24, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
    "gemma4": GEMMA4 | {"attention.head_count_kv": np.array([2, 1])},
    "gemma4-moe": GEMMA4 | EXPERTS,
    "gemma4-e2b": GEMMA4
    | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
    | {"feed_forward_length": np.array([96, 96, 192, 192])},
}
# Checkpoint names that the gguf package's table has under other spellings.
RENAMED = {
    r"(experts\.\w+_proj|layer_scalar|sinks)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"e_score_correction_bias": "e_score_correction.bias",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}
ABSURD = [0, -1, 3, 0.5, 2**31 - 1, 1e300, np.nan, "x", ["x"], np.ones(2), np.zeros(9, int)]

TOWER = {
    "embedding_length": 64,
    "attention.head_count": 2,
    "attention.layer_norm_epsilon": 1e-6,
    "patch_size": 16,
    "image_size": 96,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# Each family's markers, and its projector's own keys.
PROJECTORS = {
    "qwen3vl": (
        ["<|vision_start|>", "<|vision_end|>"],
        {"projector_type": "qwen3vl_merger", "block_count": 3}
        | {"is_deepstack_layers": [False, True, False]},
    ),
    "gemma4": (["<|image>", "<image|>"], {"projector_type": "gemma4v", "block_count": 2}),
}
TOWER_NAMES = {  # Applied in turn.
    r"model\.(visual|vision_tower)": "v",
    r"blocks|encoder\.layers": "blk",
    r"\.linear\.": ".",
    r"patch_embed\.proj|patch_embedder\.input_proj": "patch_embd",
    r"pos_embed\.weight|patch_embedder\.position_embedding_table": "position_embd.weight",
    r"norm1|input_layernorm": "ln1",
    r"norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"(self_)?attn\.(o_)?proj": "attn_out",
    r"(self_)?attn\.(qkv|._norm|.)(_proj)?": r"attn_\2",
    r"mlp\.(linear_fc1|up_proj)": "ffn_up",
    r"mlp\.(linear_fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"deepstack_merger_list\.0\.(linear_)?": "deepstack.1.",
    r"v\.merger\.norm": "v.post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
}


def weights(case, tower=False):
    """Of the language model, or else of the image encoder."""
    shapes = json.loads(RECORDED[f"{case}-shapes"].item())
    return cases.checkpoint(case, {n: s for n, s in shapes.items() if ("vis" in n) == tower})


def gguf_tensors(case, architecture):
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(code, 6)
    for source, values in weights(case).items():
        for pattern, replacement in RENAMED.items():
            source = re.sub(pattern, replacement, source)
        name = table.get_name(source, try_suffixes=(".weight", ".bias", ".scale"))
        block, suffix = re.search(r"\d+|$", source)[0], source.rpartition(".")[2]
        if case == "gpt-oss" and "experts" in source:  # Inputs first, and gate and up take turns.
            values = values.swapaxes(1, 2) if values.ndim == 3 else values
            parts = {"gate": values[:, ::2], "up": values[:, 1::2]}
            for part, rows in (parts if "gate_up" in source else {"down": values}).items():
                yield f"blk.{block}.ffn_{part}_exps.{suffix}", rows
        elif "experts.gate_up" in source:
            yield f"blk.{block}.ffn_gate_up_exps.weight", values
        elif case in ("mistral3", "granite") and re.search("[qk]_proj", source):
            yield name, values.reshape(-1, 2, 32, 64).swapaxes(1, 2).reshape(values.shape)
        else:
            yield name, values + (case == "gemma3" and "norm" in source)
    if case == "phi3":
        yield "rope_factors_short.weight", cases.SHORT_FACTORS
        yield "rope_factors_long.weight", cases.LONG_FACTORS
    if architecture == "gemma4":
        yield "rope_freqs.weight", np.where(np.arange(64) < 16, 1, 1e30)


def laid_out(case):
    config = cases.config(case)
    architecture = "gemma4" if case.startswith("gemma4") else case
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        **HEADERS[case],
    }
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {name: Weight.from_array(name, v) for name, v in gguf_tensors(case, architecture)}
    return ModelFile(Path(case), {"general.architecture": architecture, **metadata}, tensors)


def converted(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    convert(folder, folder / "model.gguf", "f32", registry=installed())
    return open_gguf(folder / "model.gguf")


def difference(case, file):
    settings = installed().settings(threads=1)
    graph = describe(installed(), file, settings).graph
    with drive(installed().backends["cpu"], graph, settings=settings) as driver:
        return np.abs(driver.prefill(cases.TOKENS)[cases.KEPT] - RECORDED[case]).max()


@pytest.mark.parametrize("case", CONVERTED)
def test_a_converted_checkpoint_gives_the_recorded_logits(tmp_path, case):
    assert difference(case, converted(tmp_path, weights(case), cases.config(case))) < TOLERANCE


@pytest.mark.parametrize("case", HEADERS)
def test_a_file_gives_the_recorded_logits(case):
    assert difference(case, laid_out(case)) < TOLERANCE


@pytest.mark.parametrize("case", [case for case in HEADERS if "qwen" not in case])
def test_any_header_value_is_refused_or_described(case):
    file, settings = laid_out(case), installed().settings()
    for key, value in itertools.product(file.metadata, ABSURD):
        with contextlib.suppress(ModelError):
            describe(
                installed(), attrs.evolve(file, metadata=file.metadata | {key: value}), settings
            )


def projector_tensors(case):
    for name, values in weights(case, tower=True).items():
        for pattern, replacement in TOWER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name == "v.patch_embd.weight" and case == "qwen3vl":  # One kernel for each frame.
            yield from ((name, values[:, :, 0]), (f"{name}.1", values[:, :, 1]))
        elif name == "v.patch_embd.weight":
            yield name, values.reshape(-1, 16, 16, 3).transpose(0, 3, 1, 2)
        else:
            yield name, np.atleast_1d(values)


def write(path, keys, tensors):
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors:
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize("case", PROJECTORS)
def test_an_image_gives_the_recorded_logits(tmp_path, case):
    markers, own_keys = PROJECTORS[case]
    keys = {k: v for k, v in tiny_file().metadata.items() if k.startswith("tokenizer.ggml")}
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], *markers]
    keys["tokenizer.ggml.token_type"] = np.append(keys["tokenizer.ggml.token_type"], [3, 3])
    keys |= {"tokenizer.ggml.merges": ["x y"], "tokenizer.chat_template": "{{messages[0].content}}"}
    file = laid_out(case)
    tensors = ((name, weight.floats()) for name, weight in file.weights.items())
    model = write(tmp_path / "model.gguf", file.metadata | keys, tensors)
    keys = {f"clip.vision.{key}": value for key, value in (TOWER | own_keys).items()}
    keys |= {"general.architecture": "clip", "clip.has_vision_encoder": True}
    mmproj = write(tmp_path / "mmproj.gguf", keys, projector_tensors(case))
    Image.fromarray(cases.IMAGE).save(tmp_path / "image.png")
    before, after = ({"type": "text", "text": x.decode()} for x in (cases.BEFORE, cases.AFTER))
    content = [before, {"type": "image", "image": tmp_path / "image.png"}, after]

    with Engine.load(model, mmproj=mmproj, image_max_tokens=70, backend="cpu", threads=1) as engine:
        prompt = engine.prepare([{"role": "user", "content": content}])
        logits = engine.logits(prompt, first=len(prompt) - len(cases.AFTER))
    assert np.abs(logits[:, :32] - RECORDED[f"{case}-image"]).max() < TOLERANCE


def test_qwen_converts_as_published_with_its_mtp_block(tmp_path):
    """Inside a multimodal checkpoint, and with the MTP block's experts stored one by one."""
    own, rng = weights("qwen35moe"), np.random.default_rng(0)
    tensors = {re.sub("^model.", "model.language_model.", name): v for name, v in own.items()}
    tensors["model.visual.merger.norm.weight"] = np.ones(4, np.float32)
    block = {n.replace("model.layers.1", "mtp.layers.0"): v for n, v in own.items() if ".1." in n}
    experts = "mtp.layers.0.mlp.experts"
    gate, up = np.split(block.pop(f"{experts}.gate_up_proj"), 2, axis=1)
    for part, bank in {"gate": gate, "up": up, "down": block.pop(f"{experts}.down_proj")}.items():
        block |= {f"{experts}.{n}.{part}_proj.weight": matrix for n, matrix in enumerate(bank)}
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    norms["shared_head_norm"] = "norm"
    block |= {f"mtp.{source}.weight": rng.random(64, np.float32) for source in norms.values()}
    block["mtp.fc.weight"] = rng.random((64, 128), np.float32)
    config = {"model_type": "qwen3_5_moe", "text_config": cases.config("qwen35moe")}

    file = converted(tmp_path, tensors | block, config)
    assert difference("qwen35moe", file) < TOLERANCE
    assert (file.count("block_count"), file.count("nextn_predict_layers")) == (3, 1)
    wanted = {
        name.replace("blk.1.", "blk.2."): weight.floats()
        for name, weight in file.weights.items()
        if name.startswith("blk.1.")
    }
    wanted |= {f"blk.2.nextn.{n}.weight": block[f"mtp.{s}.weight"] + 1 for n, s in norms.items()}
    wanted["blk.2.nextn.eh_proj.weight"] = block["mtp.fc.weight"]
    got = {name: w.floats() for name, w in file.weights.items() if name.startswith("blk.2.")}
    np.testing.assert_equal(got, wanted)
