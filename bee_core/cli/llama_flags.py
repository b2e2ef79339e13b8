"""llama.cpp's flags that Bee has no use for. Each is reported or refused, never ignored."""

from __future__ import annotations

import itertools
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


def _each(*parts: str) -> str:
    """Every flag made of one word from each part."""
    return " ".join(map("".join, itertools.product(*(part.split(" ") for part in parts))))


_ONE_CARD = "Bee uses one card. Pick it with --device"
_SAMPLERS = "Bee lacks this sampler. Use --top-k, --min-p, --xtc-probability or --mirostat"
_THREADS = "Bee places its own threads; taskset and nice work as usual"
_DRAFTER = "A drafter runs beside the target, or on the CPU with --spec-draft-ngl 0"
_MERGE = "Merge it into the model first"
_DOWNLOAD = "Download the file and use -m or --mmproj, or use -hf"
_NO_TOOLS = "The server runs no tools and opens no tunnels. Leave that to the client or a proxy"
_NO_MEDIA = "Bee takes text and images, and writes text"
_TEMPLATE = "Use --chat-template-file, or put the text in the prompt"
_SCHEDULING = "cpu-mask cpu-range cpu-strict prio poll"

_NO_EFFECT = (
    # Kernels and memory.
    _idle("--flash-attn -fa", "attention is always fused"),
    _idle("--kv-unified -kvu --no-kv-unified -no-kvu", "sequences always share one context", 0),
    _idle("--cont-batching -cb --no-cont-batching -nocb", "batching is always continuous", 0),
    _idle("--no-host", "Bee places its own host buffers", 0),
    _idle("--kv-offload -kvo", "a layer's cache is always where its attention runs", 0),
    _idle("--direct-io -dio --no-direct-io", "files are mapped, or read with --no-mmap", 0),
    _idle("--lazy-mode -lzm", "files are mapped, or read with --no-mmap"),
    _idle("--check-tensors", "headers are checked at load, and results for NaN", 0),
    _idle("--warmup --no-warmup", "there is no warm-up run", 0),
    _idle("--no-fused-gdn", "the delta rule has one kernel", 0),
    _idle("--moe-cache-cpu-share", "the CPU computes every expert that the cache lacks"),
    _idle("--fit-ctx -fitc", "an unstated context shrinks to 2,048 tokens at the least"),
    _idle("--mmproj-device -mmdev", "the projector runs beside the model, or on the CPU"),
    _idle("--mtmd-batch-max-tokens", "an image is encoded a view at a time"),
    _idle(_each("--", _SCHEDULING, " -batch") + " -C -Cr -Cb -Crb --numa", _THREADS),
    _idle(
        _each("--backend --no-backend", "-sampling") + " -bs", "sampling is the same everywhere", 0
    ),
    # The cache.
    _idle("--no-context-shift", "the context is never shifted", 0),
    _idle("--keep", "the context is never shifted"),
    _idle("--cache-reuse", "only a shared prefix is reused"),
    _idle("--checkpoint-min-step -cms", "checkpoints follow message boundaries"),
    _idle("--slot-prompt-similarity -sps", "a request always gets the longest cached prefix"),
    _idle("--cache-idle-slots --no-cache-idle-slots", "idle prompts stay until room is needed", 0),
    _idle("--swa-full", "checkpoints let sliding layers reuse a prompt", 0),
    _idle("--kv-tail-type", "the exact tail is f16"),
    _idle(_each("-- --spec-draft-", "kvarn-window-chunk"), "attention reads pages as they are"),
    # Drafters.
    _idle("--spec-draft-p-split --draft-p-split", "trees grow best first"),
    _idle("--spec-draft-type-k -ctkd --cache-type-k-draft", "a drafter's context is f16"),
    _idle("--spec-draft-type-v -ctvd --cache-type-v-draft", "a drafter's context is f16"),
    _idle("--spec-draft-device -devd --device-draft", "the drafter runs beside the target"),
    _idle(_each("--spec-draft-", f"threads {_SCHEDULING}", " -batch"), _THREADS),
    _idle(_each("--", f"threads {_SCHEDULING}", " -batch", "-draft"), _THREADS),
    _idle("-td -tbd -Cd -Crd -Cbd -Crbd", _THREADS),
    _idle(_each("--spec-draft-", "n-ubatch ubatch-size batch-size") + " -ubd", "it follows -ub"),
    _idle(_each("-- --no-", "spec-draft-backend-sampling"), "sampling is the same everywhere", 0),
    _idle("--adaptive-decay", "it tunes a sampler that Bee lacks"),
    # The server.
    _idle("--jinja --no-jinja", "chat templates are always Jinja", 0),
    _idle("--no-skip-chat-parsing --no-cors-credentials", "that is what Bee does anyway", 0),
    _idle("--props", "a running server's properties cannot be changed", 0),
    _idle("--threads-http", "one event loop serves every connection"),
    _idle("--tags", "only a router's presets have tags"),
    _idle("--cors-methods --cors-headers", "the sites of --cors-origins may use any"),
    _idle(_each("--ui --webui", "-config", " -file"), "the page keeps its settings in the browser"),
    _idle(
        "--no-ui-mcp-proxy --no-webui-mcp-proxy --no-agent -no-ag", "the server runs no tools", 0
    ),
    # Logs and the terminal.
    _idle("--log-prefix --no-log-prefix", "warnings and errors always name their level", 0),
    _idle("--log-jsonl --no-log-jsonl --no-log-timestamps", "the log is plain lines", 0),
    _idle(_each("-- --no-", "perf show-timings"), "timings are always logged", 0),
    _idle("--verbose-prompt --display-prompt --no-display-prompt", "only the reply is shown", 0),
    _idle("--color -co --print-token-count -ptc", "only the reply is shown"),
    _idle("--conversation -cnv --interactive -i", "`bee run` chats when it has no prompt", 0),
    _idle("--interactive-first -if", "`bee run` chats when it has no prompt", 0),
    _idle("--multiline-input -mli --simple-io", "the chat takes pasted lines, or a pipe", 0),
    _idle("--no-escape", "a prompt is taken as it is", 0),
)

_REFUSED = (
    # Placement and the cache.
    _refused("--split-mode -sm", _ONE_CARD, unless="none layer"),
    _refused("--tensor-split -ts", _ONE_CARD, unless="1"),
    _refused("--main-gpu -mg", _ONE_CARD, unless="0"),
    _refused("--rpc", "Bee runs on one machine. Leave it out"),
    _refused("--no-kv-offload -nkvo", "Place layers with --gpu-layers", 0),
    _refused("--n-cpu-ffn -ncffn", r"Use -ot, as in -ot 'blk\.[0-9]\.ffn=CPU'", unless="0"),
    _refused("--context-shift", "Raise --ctx-size, with a smaller cache type if need be", 0),
    _refused("--kv-unified-per-slot", "Any request may use all of --ctx-size. Leave it out"),
    _refused("--grp-attn-n -gan", "Extend the context with --rope-scaling", unless="1"),
    _refused("--grp-attn-w -gaw", "Extend the context with --rope-scaling", unless="512"),
    _refused("--prompt-cache", "Prompts are kept in memory. Size that with --cache-ram"),
    _refused("--prompt-cache-all --prompt-cache-ro", "Prompts are kept in memory", 0),
    # Files.
    _refused("--load-mode -lm", "Use none, mmap, mlock or mmap+mlock", unless="auto"),
    _refused("--lora --lora-scaled --control-vector --control-vector-scaled", _MERGE),
    _refused("--lora-init-without-apply", _MERGE, 0),
    _refused("--control-vector-layer-range", _MERGE, 2),
    _refused("--override-kv", "Change the file with gguf-new-metadata, or use the RoPE flags"),
    _refused("--ple --shard", "Name the parts as in model-00001-of-00002.gguf"),
    _refused("--model-url -mu --mmproj-url -mmu --docker-repo -dr", _DOWNLOAD),
    _refused(
        _each(
            "--", "embd-gemma gpt-oss-20b gpt-oss-120b vision-gemma-4b vision-gemma-12b", "-default"
        )
        + " --fim-qwen-7b-spec --fim-qwen-14b-spec "
        + _each("--fim-qwen-", "1.5b 3b 7b 30b", "-default"),
        "Name the model's repository with -hf",
        0,
    ),
    # Speculation and sampling.
    _refused("--spec-draft-replace --spec-replace", "Use a drafter with the same vocabulary", 2),
    _refused("--spec-draft-sampling", "Use --spec-draft-temp auto", unless="greedy"),
    _refused("--spec-draft-override-tensor -otd --override-tensor-draft", _DRAFTER),
    _refused("--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft", _DRAFTER),
    _refused("--spec-draft-cpu-moe -cmoed --cpu-moe-draft", _DRAFTER, 0),
    _refused("--spec-synth-len --spec-synth-rates", "Time drafts with `bee bench --verify`"),
    _refused("--spec-default", NO_NGRAMS, 0),
    _refused(_each("--spec-ngram-mod-n-", "match min max"), NO_NGRAMS),
    _refused(
        _each("--spec-ngram", " -simple -map-k -map-k4v", "-size-n -size-m -min-hits"), NO_NGRAMS
    ),
    _refused("--lookup-cache-static -lcs --lookup-cache-dynamic -lcd", NO_NGRAMS),
    _refused("--adaptive-target", _SAMPLERS, unless="-1 -1.0"),
    # The server.
    _refused("--tools --tools-runtime --mcp-servers-config --mcp-servers-json", _NO_TOOLS),
    _refused("--connect-code", _NO_TOOLS),
    _refused("--agent -ag --connect --allow-unauthenticated-tools", _NO_TOOLS, 0),
    _refused("--ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls", _NO_TOOLS, 0),
    _refused("--path", "Serve other pages from elsewhere, and list them in --cors-origins"),
    _refused("--reuse-port", "Give each server a --port, or serve several models from one", 0),
    _refused("--cors-credentials", "Have the page send an --api-key in a header", 0),
    _refused("--media-allow-private-urls", "List the hosts in --media-hosts", 0),
    _refused("--skip-chat-parsing", "Use --reasoning-format none, and send no tools", 0),
    _refused("--log-prompts-dir", "See a prompt with /apply-template"),
    _refused(_each("--video-", "fps timestamp-interval ffmpeg-dir"), _NO_MEDIA),
    _refused("--audio --video --tts-lang --tts-voice", _NO_MEDIA),
    _refused("--grammar --grammar-file", "Send 'grammar' with each request"),
    _refused("--json-schema -j --json-schema-file -jf", "Send 'json_schema' with each request"),
    # The terminal.
    _refused("--prompt -p --file -f --binary-file -bf", "Give `bee run` a prompt with -p or -f"),
    _refused("--escape -e", r"Have the shell do that, as in -p $'one\ntwo'", 0),
    _refused("--in-prefix --in-suffix", _TEMPLATE),
    _refused("--in-prefix-bos", _TEMPLATE, 0),
    _refused("--output -o --output-file", "Redirect the output with >"),
    _refused("--server-base", "`bee run` loads the model itself. Use the server's chat page"),
    _refused("--version", "Run `bee --version`", 0),
    _refused("--cache-list -cl", "Run `bee models list`", 0),
    _refused("--list-devices", "Run `bee plugins`", 0),
    _refused("--completion-bash", "Run `bee completion bash`", 0),
)

# These set a variable that the Hugging Face client reads.
VARIABLES = {"--offline": "HF_HUB_OFFLINE", "--hf-token": "HF_TOKEN"}
_FOR_THE_HUB = (Foreign(("--offline",), "", 0), Foreign(("--hf-token", "-hft"), ""))

FOREIGN: Mapping[str, Foreign] = {
    flag: each for each in (*_NO_EFFECT, *_REFUSED, *_FOR_THE_HUB) for flag in each.flags
}
# A flag with its value, and how Bee spells that.
RESPELT: Mapping[tuple[str, ...], list[str]] = {
    ("--load-mode", "none"): ["--no-mmap"],
    ("--load-mode", "dio"): ["--no-mmap"],
    ("--load-mode", "mmap"): ["--mmap"],
    ("--load-mode", "mlock"): ["--no-mmap", "--mlock"],
    ("--load-mode", "mmap+mlock"): ["--mmap", "--mlock"],
    ("--spec-dm-controller", "off"): ["--no-spec-dm-adaptive"],
    ("--spec-draft-sampling", "probabilistic"): ["--spec-draft-temp", "auto"],
}
