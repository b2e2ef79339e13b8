"""A DFlash drafter as z-lab publishes it: config.json beside safetensors."""

from collections.abc import Iterator
from pathlib import Path

from . import documents, files
from .drafters import CONFIG, CONFIG_WORDS, LAYER, draft_with
from .verdicts import may_refuse

WORDS = """aux_hidden_state_layer_ids target_layer_ids is_causal final_logit_softcapping
    embed_tokens.weight lm_head.weight d2t full_attention"""

mutate = documents.mutator([*WORDS.split(), *CONFIG_WORDS])


def seeds() -> Iterator[bytes]:
    shapes = {f"layers.0.{name}": shape for (_, name), shape in LAYER.items()}
    shapes |= {"fc": [32, 32], "hidden_norm": [32], "norm": [32]}
    drafter = CONFIG | {
        "architectures": ["DFlashDraftModel"],
        "block_size": 4,
        "num_target_layers": 4,
        "tensors": {f"{name}.weight": ["BF16", *shape] for name, shape in shapes.items()},
    }
    yield documents.encode(drafter | {"dflash_config": {"mask_token_id": 9}})
    drafter |= {"layer_types": ["sliding_attention"], "sliding_window": 8}
    drafter |= {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    yield documents.encode(
        drafter | {"dflash_config": {"mask_token_id": 9, "target_layer_ids": [1]}}
    )


@may_refuse
def check(data: bytes) -> None:
    folder = Path("drafter")
    with files.writing():
        parts = files.safetensors_parts(documents.decode(data)["tensors"])
    files.write_safetensors(folder / "model.safetensors", *parts)
    files.write(folder / "config.json", data)
    draft_with(folder)
