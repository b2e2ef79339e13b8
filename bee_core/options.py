"""The options of `Engine.load` that core itself reads, under llama.cpp's names."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from .contracts.options import Option, Parser, choice, integer, real, switch, text
from .hookspecs import hookimpl
from .logs import get_logger

log = get_logger("engine")

# Each sampler by its letter in --sampler-seq, in the usual order.
_SAMPLERS = {
    "e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p",
    "m": "min_p", "x": "xtc", "t": "temperature",
}  # fmt: skip
_SAMPLER_NAMES = {name.replace("_", ""): name for name in _SAMPLERS.values()}
_SAMPLER_NAMES |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}


def or_word(parser: Parser, *words: str) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return value if value in words else parser(value)
        except ValueError as fault:
            raise ValueError(f"{fault}, or {' or '.join(words)}") from None

    return parse


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path")
    return os.path.expanduser(value)  # noqa: PTH111 - Path would turn "" into ".".


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string")
    return value


def _names(value: Any) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    stripped = (str(word).strip() for word in words)
    return tuple(dict.fromkeys(word for word in stripped if word not in ("", "none")))


def _json_object(value: Any) -> Mapping[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError('expected a JSON object, such as {"enable_thinking": false}')
    return dict(parsed)


def _token_bias(value: Any) -> tuple[int, float]:
    """`15043+1.5`, `15043-inf`, or a pair whose bias may be False to ban the token."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)([+-].+)", value)):
        value = match.groups()
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("expected TOKEN+BIAS or TOKEN-BIAS, such as 15043+1.5")
    banned = value[1] is False or value[1] in ("-inf", -math.inf)
    return integer(0)(value[0]), -math.inf if banned else real(-1e30, 1e30)(value[1])


def _context_size(value: Any) -> int:
    """`32768`, or `32k`."""
    match = re.fullmatch(r"(\d{1,9})[kK]", str(value))
    return int(integer(0, 2**26)(int(match[1]) * 1024 if match else value))


def _tail_tokens(value: Any) -> int:
    """A count or `auto`, or BeeLlama's lists for full and sliding layers: `N,N`, `full=N,swa=N`."""
    words = re.sub(r"\b(full|swa)=", "", value).split(",") if isinstance(value, str) else [value]
    counts = {1024 if word == "auto" else int(integer(0, 65536)(word)) for word in words}
    if len(counts) > 1:
        log.warning(f"All layers have one exact tail, so --kv-tail-tokens is {max(counts)}.")
    return max(counts)


def memory_size(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([MGT])(?:I?B)?", str(value).strip().upper())
    if not match or not float(match[1]):
        raise ValueError("expected a size such as 16G or 512M")
    return int(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2))


def _samplers(value: Any) -> tuple[str, ...]:
    """Names in a list or between semicolons, or a word of their letters."""
    if isinstance(value, str) and value not in _SAMPLER_NAMES and set(value) <= set(_SAMPLERS):
        value = [_SAMPLERS[letter] for letter in value]
    words = re.split("[;,]", value) if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        raise ValueError(f"expected some of {';'.join(_SAMPLERS.values())}")
    keys = [re.sub(r"[-_\s]", "", str(word).lower()) for word in words]
    if unknown := [key for key in keys if key not in _SAMPLER_NAMES]:
        # Clients send every sampler that they know of, and llama.cpp skips the others too.
        log.warning(f"Bee has no sampler {unknown!r:.80}, so the chain goes on without it.")
    return tuple(dict.fromkeys(_SAMPLER_NAMES[key] for key in keys if key in _SAMPLER_NAMES))


_layers = or_word(integer(-1), "auto", "all")
_threads = integer(-1, 1024)

# fmt: off
_model = partial(Option, group="model")
MODEL = (
    _model(("--model", "-m"), _path, None, "a GGUF file, or a name from `bee models list`"),
    _model(("--hf-repo", "-hf", "-hfr", "--hf"), text, None,
           "USER/REPO[:QUANT] on Hugging Face; safetensors are converted"),
    _model(("--hf-file", "-hff"), text, None, "the file to take from that repository"),
    _model(("--mmap",), switch, True, "map the file rather than read it", negations=("--no-mmap",)),
    _model(("--mlock",), switch, False, "keep the model from being swapped out"),
)

_compute = partial(Option, group="compute")
COMPUTE = (
    _compute(("--backend",), text, "auto", "auto, cpu, or an installed GPU backend"),
    _compute(("--device", "-dev"), text, None, "which of the backend's devices to use"),
    _compute(("--gpu-layers", "-ngl", "--n-gpu-layers"), _layers, "auto",
             "layers on the GPU, the rest on the CPU: N, auto or all"),
    _compute(("--threads", "-t"), _threads, -1, "CPU threads; -1 uses the cores allowed"),
    _compute(("--threads-batch", "-tb"), _threads, -1, "threads in prefill; -1 is as --threads"),
    _compute(("--batch-size", "-b"), integer(1), 2048, "upper bound on --ubatch-size"),
    _compute(("--ubatch-size", "-ub"), integer(0, 65536), 0,
             "prompt tokens in one pass; 0 suits the backend"),
    _compute(("--parallel", "-np", "--n-parallel"), integer(-1, 256), -1,
             "sequences at once, which share the context; -1 is one, or four in a server"),
)

_cache = partial(Option, group="cache")
CACHE = (
    _cache(("--ctx-size", "-c"), _context_size, 0,
           "tokens of context, as in 32k; 0 is the trained length, or as much of it as fits"),
    _cache(("--cache-type-k", "-ctk"), text, "f16",
           "how keys are stored: auto, or a type from `bee plugins`"),
    _cache(("--cache-type-v", "-ctv"), text, "f16", "how values are stored"),
    _cache(("--cache-type-k-swa",), text, None, "and keys in sliding layers, if not as -ctk"),
    _cache(("--cache-type-v-swa",), text, None, "and values in sliding layers, if not as -ctv"),
    _cache(("--cache-bits",), real(2, 16), None,
           "mean bits a value for the type auto; by default the most that fit"),
    _cache(("--kv-tail-tokens",), _tail_tokens, 128, "recent tokens that stay exact; auto is 1024"),
    _cache(("--fit", "-fit"), switch, True, "shrink unstated sizes to fit, refuse stated ones",
           negations=("--no-fit",)),
    _cache(("--max-memory",), memory_size, None, "plan within so much of the host's, as in 8G"),
    _cache(("--max-device-memory",), memory_size, None, "and within so much of the GPU's"),
    _cache(("--cache-prompt",), switch, True, "reuse what earlier prompts share with this one",
           negations=("--no-cache-prompt",), per_request=True),
    _cache(("--cache-ram", "-cram"), integer(-1), -1,
           "MiB of prompt checkpoints beyond one a sequence; -1 is what the plan can spare"),
    _cache(("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints"), integer(0), 32,
           "most checkpoints for each sequence"),
    _cache(("--checkpoint-every-n-tokens", "-cpent"), integer(-1), 8192,
           "also checkpoint a long prompt this often; -1 is never"),
)

_spec = partial(Option, group="speculation")
SPECULATION = (
    _spec(("--spec-type",), _names, (),
          "comma list of strategies, none, or auto, which `bee run` and `bee serve` default to"),
    _spec(("--spec-draft-model", "-md", "--model-draft"), _path, None, "the drafter's file"),
    _spec(("--spec-draft-hf", "-hfd", "-hfrd", "--hf-repo-draft"), text, None,
          "the drafter as USER/REPO[:QUANT]"),
    _spec(("--spec-draft-ngl", "-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft"), _layers,
          "auto", "0 keeps the drafter on the CPU; otherwise it runs beside the target"),
    _spec(("--spec-draft-n-max", "--draft", "--draft-n", "--draft-max"), integer(0, 1024), 16,
          "most tokens in a draft's main path", per_request=True),
    _spec(("--spec-draft-n-min", "--draft-min", "--draft-n-min"), integer(0), 0,
          "drop shorter drafts", per_request=True),
    _spec(("--spec-draft-p-min", "--draft-p-min"), real(0, 1), 0.0,
          "cut a draft at the first less likely token", per_request=True),
    _spec(("--spec-draft-temp",), or_word(real(0), "auto"), 0.0,
          "sample drafts: keeps the distribution, not the text; auto follows --temp"),
    _spec(("--spec-dm-adaptive",), switch, True, "let a controller size the drafts",
          negations=("--no-spec-dm-adaptive",)),
    _spec(("--spec-dm-controller",), text, None, "which controller; see `bee plugins`"),
)

_sample = partial(Option, group="sampling", per_request=True)
SAMPLING = (
    _sample(("--max-tokens", "-n", "--predict", "--n-predict"), integer(-2), -1,
            "most tokens in a reply; -1 runs until the context is full"),
    _sample(("--seed", "-s"), integer(-1, 2**64 - 1), -1, "-1 picks one at random"),
    _sample(("--temperature", "--temp"), real(), 0.8, "0 is greedy"),
    _sample(("--top-k",), integer(-1), 40, "0 is off"),
    _sample(("--top-p",), real(0, 1), 0.95, "1 is off"),
    _sample(("--min-p",), real(0, 1), 0.05, "0 is off"),
    _sample(("--typical-p", "--typical"), real(0, 1), 1.0, "1 is off"),
    _sample(("--xtc-probability",), real(0, 1), 0.0, "how often XTC drops the best; 0 is off"),
    _sample(("--xtc-threshold",), real(0, 1), 0.1, "of tokens this likely, it keeps the last"),
    _sample(("--min-keep",), integer(0), 0, "tokens that those four filters must leave"),
    _sample(("--top-nsigma", "--top-n-sigma"), real(), -1.0,
            "keep logits within so many deviations of the best; -1 is off"),
    _sample(("--dynatemp-range",), real(0, 1e6), 0.0,
            "let the entropy move the temperature this far; 0 is off"),
    _sample(("--dynatemp-exp", "--dynatemp-exponent"), real(0), 1.0, "the power of that entropy"),
    _sample(("--mirostat",), integer(0, 2), 0, "version 1 or 2 replaces the chain; 0 is off"),
    _sample(("--mirostat-ent", "--mirostat-tau"), real(0, 1e3), 5.0, "its aim, in bits a token"),
    _sample(("--mirostat-lr", "--mirostat-eta"), real(0, 1e3), 0.1, "how fast it corrects itself"),
    _sample(("--samplers", "--sampler-seq", "--sampling-seq"), _samplers, tuple(_SAMPLERS.values()),
            "the chain, as names between semicolons or as letters"),
    _sample(("--repeat-penalty",), real(1e-3, 1e3), 1.0, "1 is off"),
    _sample(("--repeat-last-n",), integer(-1), 64, "tokens that penalties look at; -1 is all"),
    _sample(("--presence-penalty",), real(-1e6, 1e6), 0.0, "0 is off"),
    _sample(("--frequency-penalty",), real(-1e6, 1e6), 0.0, "0 is off"),
    _sample(("--dry-multiplier",), real(0, 1e6), 0.0, "strength of the DRY penalty; 0 is off"),
    _sample(("--dry-base",), real(1, 1e6), 1.75, "its growth with each repeated token"),
    _sample(("--dry-allowed-length",), integer(0, 2**20), 2, "shortest repeat that it punishes"),
    _sample(("--dry-penalty-last-n",), integer(-1), -1, "tokens that it looks at; -1 is all"),
    _sample(("--dry-sequence-breakers", "--dry-sequence-breaker"), _string, ("\n", ":", '"', "*"),
            "text that ends a repeat; none clears the list", repeatable=True),
    _sample(("--logit-bias", "-l"), _token_bias, (), "TOKEN+BIAS or TOKEN-BIAS", repeatable=True),
    _sample(("--ignore-eos",), switch, False, "never choose an end token"),
    _sample(("--stop", "-r", "--reverse-prompt"), _string, (), "end the reply before this text",
            repeatable=True),
    _sample(("--special", "-sp"), switch, False, "show control tokens in the text"),
)

_chat = partial(Option, group="chat")
CHAT = (
    _chat(("--chat-template",), text, None, "Jinja source, or chatml, in place of the model's"),
    _chat(("--chat-template-file",), _path, None, "the same, from a file"),
    _chat(("--chat-template-kwargs",), _json_object, {}, "variables for the template, as JSON",
          per_request=True),
    _chat(("--reasoning", "-rea"), choice("on", "off", "auto"), "auto",
          "whether the model thinks first: on, off or auto", per_request=True),
    _chat(("--parse-special",), switch, False,
          "read control tokens in messages and tools as tokens, not text",
          negations=("--no-parse-special",), per_request=True),
)
# fmt: on


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return MODEL + COMPUTE + CACHE + SPECULATION + SAMPLING + CHAT
