"""Tiny Hugging Face checkpoints, written as transformers lays them out."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

from bee_core.testing.tiny_models import CHATML, tiny_file

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 64, 96, 4, 2, 32, 288


def random_tensors(model_type, tied):
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "post_attention_layernorm.weight": (WIDTH,),
        "self_attn.q_proj.weight": (HEADS * HEAD_DIM, WIDTH),
        "self_attn.k_proj.weight": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.v_proj.weight": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, HEADS * HEAD_DIM),
        "mlp.gate_proj.weight": (HIDDEN, WIDTH),
        "mlp.up_proj.weight": (HIDDEN, WIDTH),
        "mlp.down_proj.weight": (WIDTH, HIDDEN),
    }
    if model_type == "qwen2":
        layer |= {
            f"self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj.weight"][:1] for x in "qkv"
        }
    if model_type == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (HEAD_DIM,) for x in "qk"}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes |= {} if tied else {"lm_head.weight": (VOCABULARY, WIDTH)}
    rng = np.random.default_rng(0)
    # Multiples of 1/128 below 2 are exact in every float type.
    return {
        name: (rng.integers(-40, 41, shape) / 128 + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def save_tensors(path, tensors, dtype):
    """BF16 is saved as 16-bit integers and relabelled, since NumPy has no such type."""
    if dtype != "bfloat16":
        safetensors.numpy.save_file({k: v.astype(dtype) for k, v in tensors.items()}, path)
        return
    halves = {k: (v.view(np.uint32) >> 16).astype(np.uint16) for k, v in tensors.items()}
    data = safetensors.numpy.save(halves)
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def tokenizer_json():
    keys = tiny_file().metadata
    tokens, kinds = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"].tolist()
    return {
        "added_tokens": [
            {"id": index, "content": tokens[index], "special": kind == gguf.TokenType.CONTROL}
            for index, kind in enumerate(kinds)
            if kind != gguf.TokenType.NORMAL
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {
            "type": "BPE",
            "vocab": {
                text: i for i, text in enumerate(tokens) if kinds[i] == gguf.TokenType.NORMAL
            },
            "merges": [merge.split(" ") for merge in keys["tokenizer.ggml.merges"]],
        },
    }


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a checkpoint, and returns its folder and its tensors. Keywords change its config."""

    def write(model_type="llama", *, shards=1, dtype="bfloat16", change=None, **config):
        folder = tmp_path / "checkpoint"
        folder.mkdir()
        tensors = random_tensors(model_type, config.get("tie_word_embeddings"))
        tensors = {k: v for k, v in (tensors | (change or {})).items() if v is not None}
        files = {
            "config.json": {
                "architectures": ["TinyForCausalLM"],
                "model_type": model_type,
                "vocab_size": VOCABULARY,
                "num_hidden_layers": 2,
                "hidden_size": WIDTH,
                "intermediate_size": HIDDEN,
                "num_attention_heads": HEADS,
                "num_key_value_heads": KV_HEADS,
                "head_dim": HEAD_DIM,
                "max_position_embeddings": 256,
                "rms_norm_eps": 1e-5,
                **config,
            },
            "tokenizer.json": tokenizer_json(),
            "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": CHATML},
        }
        names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        places = {name: names[i % shards] for i, name in enumerate(tensors)}
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": places}
        for file in names:
            part = {name: tensors[name] for name in tensors if places[name] == file}
            save_tensors(folder / (file if shards > 1 else "model.safetensors"), part, dtype)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return folder, tensors

    return write


@pytest.fixture
def write_gguf():
    """Writes tensors with the gguf package. Keywords go to its writer."""

    def write(path, tensors, keys=None, **options):
        writer = gguf.GGUFWriter(path, "test", **options)
        for key, value in (keys or {}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write
