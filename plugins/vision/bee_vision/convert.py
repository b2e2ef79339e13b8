"""Write a SmolVLM checkpoint's vision tower as an mmproj GGUF, in the form that llama.cpp reads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf

from bee_core import ModelError
from bee_core.contracts.weights import Weight
from bee_core.files import expanded, resolved
from bee_core.loading.convert import check_output, write_gguf
from bee_core.loading.convert_model import Tensor
from bee_core.loading.model_files import damaged, read_json
from bee_core.loading.safetensors_file import open_safetensors
from bee_core.loading.weight_types import WEIGHT_TYPES

from .fetching import CONVERTIBLE, PREPROCESSOR

_TOWER = "model.vision_model"
_MODULES = {
    "v.patch_embd": f"{_TOWER}.embeddings.patch_embedding",
    "v.position_embd": f"{_TOWER}.embeddings.position_embedding",
    "v.post_ln": f"{_TOWER}.post_layernorm",
    "mm.model.fc": "model.connector.modality_projection.proj",
}
_LAYER_MODULES = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
# What transformers assumes where a vision_config is silent.
_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def output_name(name: str) -> str:
    return f"mmproj-{name}-F16.gguf"


def run_command(source: str, outfile: str | None) -> Path:
    folder = expanded(source)
    name = resolved(folder).name
    output = Path(outfile or output_name(name))
    convert(folder, output, name)
    return output


def convert(folder: Path, output: Path, name: str) -> None:
    check_output(output)
    config = read_json(folder / "config.json")
    if config.get("model_type") not in CONVERTIBLE:
        raise ModelError(
            f"{folder} holds a {config.get('model_type')!r:.40} model, and Bee converts only "
            "SmolVLM's projector. Use a published mmproj GGUF."
        )
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    writer.add_name(os.fsencode(name).decode(errors="replace"))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    try:
        vision = _DEFAULTS | config["vision_config"]
        if vision["hidden_act"] != _DEFAULTS["hidden_act"]:
            raise ValueError(f"the activation {vision['hidden_act']}")
        tensors = list(_tensors(open_safetensors(folder), _count(vision["num_hidden_layers"])))
        _write_sizes(writer, vision, {tensor.name: tensor.source for tensor in tensors})
        _write_preprocessing(writer, read_json(folder / PREPROCESSOR))
        writer.add_vision_projector_scale_factor(_count(config.get("scale_factor", 2)))
    except (LookupError, TypeError, ValueError) as fault:
        raise damaged(folder, f"does not describe a whole projector ({fault!r:.120})") from None
    stored = [(tensor, WEIGHT_TYPES[_stored_type(tensor)]) for tensor in tensors]
    write_gguf(writer, output, stored, f"Converting the projector of {name}")


def _tensors(weights: Mapping[str, Weight], layers: int) -> Iterator[Tensor]:
    def module(name: str, source: str) -> Iterator[Tensor]:
        for suffix in ("weight", "bias") if f"{source}.bias" in weights else ("weight",):
            weight = weights[f"{source}.{suffix}"]
            if weight.type not in ("F32", "F16", "BF16"):
                raise TypeError(f"{weight.name} is {weight.type} {weight.shape}")
            yield Tensor(f"{name}.{suffix}", weight)

    for name, source in _MODULES.items():
        yield from module(name, source)
    for layer in range(layers):
        for name, source in _LAYER_MODULES.items():
            yield from module(f"v.blk.{layer}.{name}", f"{_TOWER}.encoder.layers.{layer}.{source}")


def _stored_type(tensor: Tensor) -> str:
    multiplied = len(tensor.source.shape) > 1 and not tensor.name.startswith("v.position_embd")
    return "F16" if multiplied else "F32"


def _write_sizes(
    writer: gguf.GGUFWriter, vision: Mapping[str, Any], weights: Mapping[str, Weight]
) -> None:
    width, _, _, patch = weights["v.patch_embd.weight"].shape
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_embedding_length(width)
    writer.add_vision_patch_size(patch)
    writer.add_vision_feed_forward_length(weights["v.blk.0.ffn_up.weight"].rows)
    writer.add_vision_projection_dim(weights["mm.model.fc.weight"].rows)
    writer.add_vision_block_count(_count(vision["num_hidden_layers"]))
    writer.add_vision_head_count(_count(vision["num_attention_heads"]))
    writer.add_vision_attention_layernorm_eps(float(vision["layer_norm_eps"]))
    writer.add_vision_use_gelu(True)


def _write_preprocessing(writer: gguf.GGUFWriter, settings: Mapping[str, Any]) -> None:
    tile = _count(settings["max_image_size"]["longest_edge"])
    split = settings.get("do_image_splitting", True)
    writer.add_vision_image_size(tile)
    writer.add_vision_preproc_image_size(
        _count(settings["size"]["longest_edge"]) if split else tile
    )
    writer.add_vision_image_mean([float(value) for value in settings["image_mean"]])
    writer.add_vision_image_std([float(value) for value in settings["image_std"]])


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 < value < 2**31:
        raise ValueError(f"{value!r} is not a count")
    return value
