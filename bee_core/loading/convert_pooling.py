"""How sentence-transformers pools a checkpoint's hidden states, as GGUF says it."""

from __future__ import annotations

import json
from pathlib import Path

import gguf

from ..contracts.errors import ModelError
from .model_files import damaged, open_model_file, read_json

_MODES = {
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
    "lasttoken": "LAST",
}


def read_pooling(folder: Path) -> gguf.PoolingType | None:
    """None for a checkpoint that is not an embedder."""
    if not (path := folder / "modules.json").exists():
        return None
    with open_model_file(path) as (file, _):
        try:
            kinds = {each["type"].rpartition(".")[2] for each in json.load(file)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise damaged(path, "is not a list of modules") from None
    if "Pooling" not in kinds:
        return None
    config = read_json(folder / "1_Pooling" / "config.json")
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    mode = str(config.get("pooling_mode") or "+".join(set(flagged) - {"include_prompt"}))
    if others := kinds - {"Transformer", "Pooling", "Normalize"} or {mode} - _MODES.keys():
        raise ModelError(f"{folder}: Bee cannot convert an embedder with {min(others)!r:.40}.")
    return gguf.PoolingType[_MODES[mode]]
