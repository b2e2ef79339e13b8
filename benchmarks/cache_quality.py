"""Measure what cache types cost in quality, and print Markdown tables.

    python benchmarks/cache_quality.py table MODEL.gguf TEXT      with the window and without
    python benchmarks/cache_quality.py planted MODEL.gguf TEXT    with faults planted in the keys
    python benchmarks/cache_quality.py passkey MODEL.gguf TEXT    retrieval from 7,000 tokens

`planted` needs a model of the llama architecture. Each type serves for both keys and values.
`auto:3.4` is the mixture with a budget of 3.4 bits.
"""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import markdown_tables
import numpy as np

from bee_core import Engine
from bee_core.cli.divergence import Baseline, Divergence, split_text, temporary_store
from bee_core.contracts.model import Model
from bee_core.contracts.ops import Attention, Graph, Tap
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.files import read_text
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import Feed, drive
from bee_core.text.tokenizer import Tokenizer

TYPES = "turbo4,turbo3_tcq,turbo3,turbo2_tcq,turbo2"
CHUNK_TOKENS, CHUNKS = 2048, 2
TAILS = "128,0"
FAULT_SIZE = 50
BIASED_CHANNELS = 4  # The two slowest RoPE pairs, which are a llama head's last channels.
OUTLIER_CHANNELS = [6, 7, 30, 31, 52, 53]  # A fast pair, a middling one and a slow one.
LOCKS = ("red", "green", "blue", "yellow", "purple", "silver")


class Bench:
    def __init__(
        self, model: Path, text: Path, threads: int, chunk_tokens: int, chunks: int, types: str
    ) -> None:
        self.types = types.split(",")
        self.registry = Registry.discover()
        self.settings = self.registry.settings(model=model, threads=threads, ctx_size=chunk_tokens)
        self.file = open_gguf(model)
        self.vocabulary = Tokenizer(self.file)
        self.text = read_text(text)
        self.chunks = split_text(self.vocabulary, self.text, chunk_tokens, chunks)
        self._architecture = self.registry.architectures[self.file.architecture]

    def engine(self, cache_type: str, **options: object) -> Engine:
        name, _, bits = cache_type.partition(":")
        types = {"cache_type_k": name, "cache_type_v": name, "cache_bits": float(bits or 0)}
        return Engine(self.settings.replace(**types, **options), self.registry)

    def divergences(self, tails: list[int]) -> Iterator[tuple[str, int, Divergence]]:
        with temporary_store() as store:
            with self.engine("f16") as engine:
                baseline = Baseline(engine, self.chunks, store)
            yield "f16", tails[0], baseline.itself
            for tail in tails:
                for name in self.types:
                    with self.engine(name, kv_tail_tokens=tail) as engine:
                        yield name, tail, baseline.compare(engine)

    def describe(self, file: ModelFile) -> Model:
        return self._architecture.describe(file, self.settings)

    def plant(self, tensors: dict[str, np.ndarray]) -> None:
        """Let every later engine see these tensors in the model's file."""

        def describe(file: ModelFile, settings: Settings) -> Model:
            planted = {name: Weight.from_array(name, values) for name, values in tensors.items()}
            # With a path that does not exist, it cannot share the real file's cached key scales.
            nowhere = file.path / "planted"
            return self.describe(ModelFile(nowhere, file.metadata, {**file.weights, **planted}))

        changed = attrs.evolve(self._architecture, describe=describe)
        self.registry.architectures[changed.name] = changed


def compare(bench: Bench, tails: str) -> dict[str, Any]:
    found = [
        {"cache": name, "tail": tail, **attrs.asdict(divergence)}
        for name, tail, divergence in bench.divergences([int(tail) for tail in tails.split(",")])
    ]
    return {"chunks": len(bench.chunks), "chunk_tokens": len(bench.chunks[0]), "caches": found}


def measure(model: Path, text: Path, threads: int) -> dict[str, Any]:
    return compare(Bench(model, text, threads, CHUNK_TOKENS, CHUNKS, TYPES), TAILS)


def markdown(compared: Mapping[str, Any]) -> str:
    f16, *others = compared["caches"]
    rows = [["`f16`", *[""] * 5, f"{f16['perplexity']:.3f}"]]
    for found in others:
        klds = f"{found['mean_kld']:.4f}", f"{found['median_kld']:.4f}", f"{found['p999_kld']:.3f}"
        rest = f"{found['top1']:.1%}", f"{found['perplexity']:.3f}"
        rows.append([f"`{found['cache']}`", str(found["tail"]), *klds, *rest])
    headings = "Cache", "Tail", "Mean KLD", "Median", "99.9%", "Top-1", "Perplexity"
    text = f"Chunks: {compared['chunks']}, of {compared['chunk_tokens']:,} tokens."
    return f"{markdown_tables.table(headings, rows)}\n\n{text}"


def key_biases(bench: Bench) -> dict[str, np.ndarray]:
    """In units of a channel's own deviation, or of its head's typical one if that is larger."""
    ops = bench.describe(bench.file).graph.ops
    layers = [op for op in ops if isinstance(op, Attention)]
    graph = Graph((*ops[: ops.index(layers[-1]) + 1], *(Tap(x=op.k) for op in layers)))
    with drive(bench.registry.backends["cpu"], graph, settings=bench.settings) as driver:
        keys = driver.run(Feed(bench.chunks[0][:256]), role="prefill").taps[4:]
    deviations = keys.std(axis=0).reshape(len(layers), -1, layers[0].head_dim)
    biases = FAULT_SIZE * np.maximum(deviations, deviations.mean(axis=2, keepdims=True))
    biases[..., :-BIASED_CHANNELS] = 0
    return {f"blk.{layer}.attn_k.bias": bias.ravel() for layer, bias in enumerate(biases)}


def outlier_channels(bench: Bench) -> dict[str, np.ndarray]:
    model = bench.describe(bench.file)
    tensors = {}
    for op in (op for op in model.graph.ops if isinstance(op, Attention)):
        for side, factor in (("k", FAULT_SIZE), ("q", 1 / FAULT_SIZE)):
            weight = bench.file.weight(f"blk.{op.layer}.attn_{side}.weight")
            heads = weight.floats().reshape(-1, op.head_dim, weight.columns).copy()
            heads[:, OUTLIER_CHANNELS] *= factor
            tensors[weight.name] = heads.reshape(weight.shape).astype(np.float16)
    return tensors


def passkey(bench: Bench, tokens: int) -> None:
    """Six keys are spread through the text, and each is asked for in a request of its own."""
    keys = np.random.default_rng(0).integers(10_000, 100_000, len(LOCKS)).tolist()
    filler = bench.vocabulary.encode(bench.text[: 10 * tokens], add_special=False)[:tokens]
    parts = [bench.vocabulary.decode(part.tolist()) for part in np.array_split(filler, 7)]
    needles = [
        f"\n\nThe pass key of the {lock} door is {key}. Remember it.\n\n"
        for lock, key in zip(LOCKS, keys, strict=True)
    ]
    haystack = "".join(
        part + needle for part, needle in zip(parts, [*needles, "\n\n"], strict=True)
    )
    rows = []
    for name in ("f16", *bench.types):
        with bench.engine(name, ctx_size=tokens + 512) as engine:
            shared = engine.tokenize(haystack)
            engine.generate(shared, max_tokens=1)  # Every question then starts from its cache.
            answers = []
            for lock in LOCKS:
                question = engine.tokenize(f"The pass key of the {lock} door is", add_special=False)
                answers.append(engine.generate(shared + question, max_tokens=7, temperature=0).text)
        found = sum(str(key) in answer for key, answer in zip(keys, answers, strict=True))
        rows.append([name, str(found), json.dumps(answers)])
    print(markdown_tables.table(["Cache", f"Keys found, of {len(keys)}", "Answers"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test", choices=("table", "planted", "passkey"))
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--types", default=TYPES)
    parser.add_argument("--tails", default=TAILS, help="values of --kv-tail-tokens for the table")
    parser.add_argument("--chunks", type=int, default=CHUNKS)
    parser.add_argument("--haystack", type=int, default=7000, help="tokens around the pass keys")
    parser.add_argument("-c", type=int, default=CHUNK_TOKENS, help="tokens in a chunk")
    parser.add_argument("-t", type=int, default=-1, help="threads")
    args = parser.parse_args()

    bench = Bench(args.model, args.text, args.t, args.c, args.chunks, args.types)
    if args.test == "passkey":
        passkey(bench, args.haystack)
    elif args.test == "table":
        print(markdown(compare(bench, args.tails)))
    else:
        for label, fault in (("a key bias", key_biases), ("outlier channels", outlier_channels)):
            bench.plant(fault(bench))
            print(f"With {label}:\n\n{markdown(compare(bench, '128'))}\n", flush=True)


if __name__ == "__main__":
    main()
