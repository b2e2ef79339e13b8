"""Write a SmolVLM checkpoint's vision tower as an mmproj GGUF, in the form that llama.cpp reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bee_core import ModelError
from bee_core.contracts.conversion import Checkpoint, Converter, Tensor
from bee_core.contracts.weights import Weight
from bee_core.files import expanded, resolved

if TYPE_CHECKING:
    import gguf

PREPROCESSOR = "preprocessor_config.json"
CONVERTIBLE = ("idefics3", "smolvlm")  # A config's model_type.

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


def run_command(source: str, outfile: str | None) -> Path:
    folder = expanded(source)
    name = resolved(folder).name
    output = Path(outfile or f"mmproj-{name}-F16.gguf")
    convert(folder, output, name)
    return output


def convert(folder: Path, output: Path, name: str) -> None:
    from bee_core.loading.convert import convert as write  # Late: `gguf` is slow to import.

    write(folder, output, "F16", name=name, converter=Converter("mmproj", _Projector))


class _Projector:
    architecture = "clip"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._sources: dict[str, Weight] = {}
        if (kind := self._config.get("model_type")) not in CONVERTIBLE:
            raise ModelError(
                f"{checkpoint.folder} holds a {kind!r:.40} model, and Bee converts only "
                "SmolVLM's projector. Use a published mmproj GGUF."
            )
        with self._explained():
            self._vision = _DEFAULTS | self._config["vision_config"]
            if self._vision["hidden_act"] != _DEFAULTS["hidden_act"]:
                raise ValueError(f"the activation {self._vision['hidden_act']}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as fault:
            cause = f"does not describe a whole projector ({fault!r:.120})"
            raise self._checkpoint.damaged(cause) from None

    def tensors(self, weights: Mapping[str, Weight]) -> list[Tensor]:
        with self._explained():
            for name, source in _modules(_count(self._vision["num_hidden_layers"])):
                self._sources[f"{name}.weight"] = weights[f"{source}.weight"]
                if f"{source}.bias" in weights:
                    self._sources[f"{name}.bias"] = weights[f"{source}.bias"]
        return [
            Tensor(name, source.shape, (source,), exact=name.startswith("v.position_embd"))
            for name, source in self._sources.items()
        ]

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_type("mmproj")
        with self._explained():
            _write_sizes(writer, self._vision, self._sources)
            _write_preprocessing(writer, self._checkpoint.json(PREPROCESSOR))
            writer.add_vision_projector_scale_factor(_count(self._config.get("scale_factor", 2)))


CONVERTERS = [Converter(kind, _Projector) for kind in CONVERTIBLE]


def _modules(layers: int) -> Iterator[tuple[str, str]]:
    yield from _MODULES.items()
    for layer in range(layers):
        for name, source in _LAYER_MODULES.items():
            yield f"v.blk.{layer}.{name}", f"{_TOWER}.encoder.layers.{layer}.{source}"


def _write_sizes(
    writer: gguf.GGUFWriter, vision: Mapping[str, Any], weights: Mapping[str, Weight]
) -> None:
    width, _, _, patch = weights["v.patch_embd.weight"].shape
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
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
