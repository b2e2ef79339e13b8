"""Three file formats hold the same drafter. Each is translated into llama.cpp's, headers only."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from bee_core import ModelError
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.loading.model_files import read_json
from bee_core.loading.safetensors_file import open_safetensors

ARCHITECTURE = "dflash"
MASK_KEY = "tokenizer.ggml.mask_token_id"

# These run as plain DFlash without complaint, and then draft badly.
_RELATIVES = {"markov_w1": "DSpark", "lilicorr": "LiliCorr"}
_BEE_TENSORS = {
    "dflash_fc.": "fc.",
    "dflash_hidden_norm.": "enc.output_norm.",
    ".post_attention_norm.": ".ffn_norm.",
}
_ZLAB_TENSORS = {
    "^model.": "^",
    "^layers.": "^blk.",
    "^hidden_norm.": "^enc.output_norm.",
    "^norm.": "^output_norm.",
    "^embed_tokens.": "^token_embd.",
    "^lm_head.": "^output.",
    "^candidate_selector.hidden_projection.": "^selector_hidden.",
    "^candidate_selector.": "^selector_",
    "_codebook": ".weight",
    ".attention_conv.": ".attn_conv_",
    ".mlp_conv.": ".ffn_conv_",
    "_base_kernel": "_base",
    ".input_layernorm.": ".attn_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
    ".self_attn.o_proj.": ".attn_output.",
    ".self_attn.": ".attn_",
    ".mlp.": ".ffn_",
    "_proj.": ".",
    "_kernel_projection.": "_proj.",
}
_ZLAB_KEYS = {
    "block_count": "num_hidden_layers",
    "block_size": "block_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "hidden_activation": "hidden_act",
    "vocab_size": "vocab_size",
    "target_block_count": "num_target_layers",
    "attention.causal": "is_causal",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "partial_rotary_factor": "partial_rotary_factor",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "attention.value_scale": "attention_value_scale",
    **{key: key for key in ("conv_kernel_size", "conv_group_size")},
    **{key: key for key in ("selector_rank", "selector_top_k")},
}
# Later sections win. The first is where the speculators format keeps the layers' sizes.
_ZLAB_SECTIONS = ("transformer_layer_config", "rope_scaling", "rope_parameters", "dflash_config")


def default_taps(count: int, target_layers: int) -> list[int]:
    """z-lab's rule: evenly from the second layer to the third last."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + tap * (target_layers - 4) / (count - 1)) for tap in range(count)]


def translate(path: Path, gguf: ModelFile | None) -> ModelFile:
    """`gguf` is the header of `path`, if that is a GGUF file."""
    if gguf is None:
        return _from_zlab(path)
    _refuse_relatives(path, [gguf.architecture, *gguf.weights, *gguf.metadata])
    if gguf.architecture == ARCHITECTURE:
        return gguf
    if gguf.architecture == "dflash-draft":
        return _from_beellama(gguf)
    raise ModelError(
        f"{path} is a {gguf.architecture!r:.40} model, not a DFlash drafter. "
        "Leave out --spec-type dflash to use it as an ordinary draft model."
    )


def _refuse_relatives(path: Path, names: list[str]) -> None:
    text = " ".join(names).lower()
    for mark, relative in _RELATIVES.items():
        if mark in text or relative.lower() in text:
            raise ModelError(
                f"{path} is a {relative} drafter, which Bee does not run. "
                "Use a DFlash or DFlash2 drafter for this target."
            )


def _renamed(weights: Mapping[str, Weight], changes: Mapping[str, str]) -> dict[str, Weight]:
    def rename(name: str) -> str:
        name = f"^{name}"
        for old, new in changes.items():
            name = name.replace(old, new)
        return name[1:]

    return {rename(name): weight for name, weight in weights.items()}


def _after_layers(taps: Any, shift: int = 1) -> np.ndarray | None:
    """llama.cpp names a tap by the layer that it enters. None stands for a damaged list."""
    is_list = isinstance(taps, list) and all(type(tap) is int for tap in taps)
    is_array = isinstance(taps, np.ndarray) and taps.dtype.kind in "iu"
    return np.asarray(taps) + shift if is_list or is_array else None


def _from_beellama(file: ModelFile) -> ModelFile:
    metadata = {
        key.replace("dflash-draft.dflash.", "dflash.").replace("dflash-draft.", "dflash."): value
        for key, value in file.metadata.items()
    }
    metadata.pop("dflash.attention.causal", None)  # Always written as false, whatever the model.
    metadata["general.architecture"] = ARCHITECTURE
    metadata["dflash.target_layers"] = _after_layers(metadata.get("dflash.target_layer_ids"))
    metadata[MASK_KEY] = metadata.get("dflash.mask_token_id")
    return attrs.evolve(file, metadata=metadata, weights=_renamed(file.weights, _BEE_TENSORS))


def _from_zlab(path: Path) -> ModelFile:
    folder = path if path.is_dir() else path.parent
    config = read_json(folder / "config.json")
    architectures = str(config.get("architectures"))
    for section in _ZLAB_SECTIONS:
        if isinstance(config.get(section), dict):
            config |= config[section]
    weights = open_safetensors(path)
    _refuse_relatives(path, [architectures, *weights, *config])
    if "dflash" not in architectures.lower() and not config.get("dflash_config"):
        raise ModelError(
            f"{path} holds {architectures:.60}, not a DFlash drafter. To use it as an ordinary "
            "draft model, make a GGUF of it with `bee convert`."
        )
    if "d2t" in weights:
        raise ModelError(
            f"{path} has a reduced vocabulary (d2t), which Bee reads only from a GGUF file. "
            "Use a GGUF of this drafter."
        )
    if (folder / "mask_embedding.pt").exists():
        raise ModelError(
            f"{path} has its own mask embedding (mask_embedding.pt), which Bee reads only from a "
            "GGUF file. Use a GGUF of this drafter."
        )
    keys = {ours: config.get(theirs) for ours, theirs in _ZLAB_KEYS.items()}
    if keys["attention.causal"] is None:
        keys["attention.causal"] = config.get("causal")
    scaling = config.get("rope_type", config.get("type", "default"))
    keys["rope.scaling.type"] = None if scaling == "default" else scaling
    keys["target_layers"] = _after_layers(config.get("target_layer_ids"))
    if isinstance(entering := config.get("aux_hidden_state_layer_ids"), list):
        keys["target_layers"] = _after_layers(entering, 0)
    keys |= _sliding_keys(config)
    metadata = {f"dflash.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {"general.architecture": ARCHITECTURE, MASK_KEY: config.get("mask_token_id")}
    file = ModelFile(path, metadata, _renamed(weights, _ZLAB_TENSORS))
    if "target_layer_ids" not in config and entering is None:
        layers = min(file.count("block_count"), len(weights))
        taps = default_taps(layers, file.count("target_block_count"))
        metadata["dflash.target_layers"] = _after_layers(taps)
    return file


def _sliding_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A window without a pattern is for every layer, which is what `use_swa` asks for."""
    window = config.get("swa_window_size") or config.get("sliding_window")
    keys = {"attention.sliding_window": window}
    if config.get("use_swa"):
        return keys
    if isinstance(kinds := config.get("layer_types"), list):
        sliding = np.array([kind == "sliding_attention" for kind in kinds])
        return keys | {"attention.sliding_window_pattern": sliding}
    return keys if config.get("use_sliding_window") else {}
