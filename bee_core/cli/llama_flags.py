"""llama.cpp's flags that Bee has no use for. Each is reported or refused, never ignored."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from ..plugins.hints import NO_NGRAMS


@attrs.frozen
class Foreign:
    flags: tuple[str, ...]
    reason: str
    values: int = 1  # How many words follow it.
    # The values with which it is merely reported; any other is refused. None: every value.
    harmless: tuple[str, ...] | None = None

    def refused(self, words: list[str]) -> bool:
        return self.harmless is not None and " ".join(words).lower() not in self.harmless


def _idle(flags: str, reason: str, values: int = 1) -> Foreign:
    return Foreign(tuple(flags.split()), reason, values)


def _refused(flags: str, reason: str, values: int = 1, *, unless: str = "") -> Foreign:
    return Foreign(tuple(flags.split()), reason, values, tuple(unless.split()))


_ONE_CARD = "Bee uses one card. Pick it with --device"
_SAMPLERS = "Bee lacks this sampler. Use --top-k, --min-p, --xtc-probability or --mirostat"
_TEXT_ONLY = "Bee only generates text. Keep llama-server for embeddings and reranking"

_FOREIGN = (
    _idle("--flash-attn -fa", "attention is always fused"),
    _idle("--kv-unified -kvu --no-kv-unified -no-kvu", "sequences always share one context", 0),
    _idle("--cont-batching -cb --no-cont-batching -nocb", "batching is always continuous", 0),
    _idle("--jinja --no-jinja", "chat templates are always Jinja", 0),
    _idle("--no-host", "Bee places its own host buffers", 0),
    _idle("--direct-io -dio --no-direct-io", "files are mapped, or read with --no-mmap", 0),
    _idle("--warmup --no-warmup", "there is no warm-up run", 0),
    _idle("--no-fused-gdn", "the delta rule has one kernel", 0),
    _idle("--no-context-shift", "the context is never shifted", 0),
    _idle("--keep", "the context is never shifted"),
    _idle("--cache-reuse", "only a shared prefix is reused"),
    _idle("--checkpoint-min-step -cms", "checkpoints follow message boundaries"),
    _idle("--log-prefix", "warnings and errors always name their level", 0),
    _idle("--spec-draft-p-split --draft-p-split", "trees grow best first"),
    _idle("--spec-draft-type-k -ctkd --cache-type-k-draft", "a drafter's context is f16"),
    _idle("--spec-draft-type-v -ctvd --cache-type-v-draft", "a drafter's context is f16"),
    _idle("--spec-draft-device -devd --device-draft", "the drafter runs beside the target"),
    _idle("--spec-draft-threads -td --threads-draft", "the drafter shares the target's threads"),
    _idle("--props", "a running server's properties cannot be changed", 0),
    _idle("--threads-http", "one event loop serves every connection"),
    _idle("--slot-prompt-similarity -sps", "a request always gets the longest cached prefix"),
    _refused("--embedding --embeddings --rerank --reranking --pooling", _TEXT_ONLY, 0),
    _refused("--slot-save-path", "Prompts are kept in memory. Size that with --cache-ram"),
    _refused("--split-mode -sm", _ONE_CARD, unless="none layer"),
    _refused("--tensor-split -ts", _ONE_CARD, unless="1"),
    _refused("--main-gpu -mg", _ONE_CARD, unless="0"),
    _refused("--no-kv-offload -nkvo", "Place layers with --gpu-layers", 0),
    _refused("--context-shift", "Raise --ctx-size, with a smaller cache type if need be", 0),
    _refused("--load-mode -lm", "Use none, mmap, mlock or mmap+mlock", unless="auto"),
    _refused("--lora", "Merge the adapter into the model first"),
    _refused("--spec-draft-replace --spec-replace", "Use a drafter with the same vocabulary", 2),
    _refused("--spec-draft-sampling", "Use --spec-draft-temp auto", unless="greedy"),
    _refused("--spec-default", NO_NGRAMS, 0),
    _refused(" ".join(f"--spec-ngram-mod-n-{end}" for end in ("match", "min", "max")), NO_NGRAMS),
    *(
        _refused(f"--spec-ngram-{kind}-{end}", NO_NGRAMS)
        for kind in ("simple", "map-k", "map-k4v")
        for end in ("size-n", "size-m", "min-hits")
    ),
    _refused("--adaptive-target", _SAMPLERS, unless="-1 -1.0"),
    _idle("--adaptive-decay", "it tunes a sampler that Bee lacks"),
)

FOREIGN: Mapping[str, Foreign] = {flag: each for each in _FOREIGN for flag in each.flags}
# A flag with its value, and how Bee spells that.
RESPELT: Mapping[tuple[str, ...], list[str]] = {
    ("--load-mode", "none"): ["--no-mmap"],
    ("--load-mode", "dio"): ["--no-mmap"],
    ("--load-mode", "mmap"): ["--mmap"],
    ("--load-mode", "mlock"): ["--no-mmap", "--mlock"],
    ("--load-mode", "mmap+mlock"): ["--mmap", "--mlock"],
    ("--spec-draft-sampling", "probabilistic"): ["--spec-draft-temp", "auto"],
}
