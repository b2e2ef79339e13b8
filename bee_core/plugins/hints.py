"""Which package to install for a name that nothing here offers. Advice only: it decides nothing."""

import difflib
from collections.abc import Iterable

# Stands for a name where a drafter is a folder or a safetensors file, which has no architecture.
SAFETENSORS_DRAFTER = "safetensors-drafter"
NO_NGRAMS = "Bee has no n-gram strategies. Use --spec-type copyspec"
_NGRAM_STRATEGIES = ("ngram-", "suffix", "recycle")  # llama.cpp's and BeeLlama's.
_BEELLAMA_CACHES = ("q6_1", "q6_0", "q3_1", "q3_0", "q2_1", "q2_0")

# The cache types that the manual recommends, best first. Of each row, the first that runs counts.
RECOMMENDED_CACHES = (
    ("f16",),
    ("q8_0",),
    ("turbo4", "kvarn4", "q4_0"),
    ("turbo3_tcq", "turbo3", "kvarn3"),
)
# What `auto` mixes, each with its squared error on Gaussian vectors.
MIXED_CACHES = {
    "turbo2_tcq": 0.0712, "turbo3_tcq": 0.019, "turbo4": 0.008,
    "kvarn2": 0.25, "kvarn3": 0.045, "kvarn4": 0.0098, "kvarn5": 0.0023, "kvarn6": 0.00055,
    "q4_0": 0.0073, "q5_0": 0.0018, "q8_0": 0.00003, "f16": 0.0,
}  # fmt: skip

# A name that begins with the key comes from the plugin in that folder of Bee's repository.
PLUGIN_FOLDERS = {
    "prism.hadamard": "model_bonsai",
    "turbo": "kvquant_turbo",
    "kvarn": "kvquant_kvarn",
    "cache-disk": "cache_disk",
    "copyspec": "spec_copyspec",
    "dflash": "spec_dflash",
    "draft-dflash": "spec_dflash",
    "spec-dflash": "spec_dflash",
    SAFETENSORS_DRAFTER: "spec_dflash",
    "mtp": "spec_mtp",
    "draft-mtp": "spec_mtp",
    "spec-mtp": "spec_mtp",
    "ddtree": "spec_ddtree",
    "spec-branch-budget": "spec_ddtree",
    "spec-draft-top-k": "spec_ddtree",
    "tree-budget": "spec_ddtree",
    "profit": "control_adaptive",
    "fringe": "control_adaptive",
    "spec-dm-": "control_adaptive",
    "reasoning-loop-": "guard_reasoning",
    "serve": "server",
    "replies": "server",
    "models-": "router",
    "no-models-": "router",
    "sleep-idle-": "router",
    "models": "library",
    **dict.fromkeys(("embedding", "rerank", "pooling", "embd-normalize"), "embeddings"),
    "ollama-": "ollama",
    "no-ollama-": "ollama",
    "complet": "completion",
    "mmproj": "vision",
    "no-mmproj": "vision",
    "image": "vision",
    "cuda": "backend_cuda",
    "metal": "backend_metal",
}
# Whole names, since a family's relatives are other families: architectures, tokenizer models, and
# "convert-" with a checkpoint's model_type.
FAMILY_FOLDERS = {
    **dict.fromkeys(("bert", "nomic-bert", "convert-bert", "convert-xlm-roberta"), "embeddings"),
    **dict.fromkeys(("gemma3", "gemma4"), "model_gemma"),
    **dict.fromkeys(("smollm3", "convert-smollm3"), "model_llama_like"),
    **dict.fromkeys(("mistral3", "phi3", "granite", "glm4moe"), "model_llama_like"),
    "gpt-oss": "model_gpt_oss",
}


def companion_flag(architecture: str) -> str:
    """The flag for a file that is no model by itself, or nothing."""
    if architecture.startswith(("dflash", "dspark", "eagle")) or architecture.endswith("assistant"):
        return "-md"
    return "--mmproj" if architecture == "clip" else ""


def way_out(name: str, known: Iterable[str], installed: Iterable[str] = ()) -> str:
    """A sentence on what to do about an unknown name, or nothing if there is no advice."""
    word = name.lstrip("-").replace("_", "-")
    folders = [folder for prefix, folder in PLUGIN_FOLDERS.items() if word.startswith(prefix)]
    for folder in [FAMILY_FOLDERS[word]] if word in FAMILY_FOLDERS else folders:
        if folder not in installed:
            package = "bee-" + folder.replace("_", "-")
            return (
                f"It comes with {package}: run `pip install ./plugins/{folder}` in Bee's checkout."
            )
    if word.startswith(_NGRAM_STRATEGIES):
        return f"{NO_NGRAMS}."
    if name in _BEELLAMA_CACHES:
        return f"That is a cache type of BeeLlama's. Bee's of that width is kvarn{name[1]}."
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else ""
