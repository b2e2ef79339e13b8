"""What each cache type costs in quality, and gains in speed, deep in a context.

    python benchmarks/long_context.py quality MODEL.gguf --text wikitext2-test.txt
    python benchmarks/long_context.py speed MODEL.gguf

`quality` reads the whole context through each type, once. `speed` reads only its start and fills
the other pages with copies, since a page takes the same time whatever it holds.
`auto:3.4` is the mixture with a budget of 3.4 bits, and `kvarn3/4096` has an exact tail of 4,096.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import markdown_tables
import numpy as np

from bee_core import Engine
from bee_core.cli.bench import Passes
from bee_core.cli.divergence import log_softmax
from bee_core.contracts.backend import PageAccess
from bee_core.contracts.options import Settings
from bee_core.engine.target import Target
from bee_core.files import read_text
from bee_core.planning.assembly import Assembly
from bee_core.plugins.registry import Registry

TYPES = "q8_0,kvarn4,turbo4,kvarn3,auto:3.4,turbo3_tcq"
COLOURS = ("red", "green", "blue", "yellow", "purple", "silver", "orange", "black")
SCORED_TOKENS = 1024  # The last of the text.
READ_TOKENS = 1024  # Before the copies.
DECODED, VERIFIED, PREFILLED = 6, 8, 32  # Tokens in a turn.


class Haystack(NamedTuple):
    tokens: list[int]
    scored: slice  # Of the tokens, as are the answers.
    answers: list[slice]


def haystack(engine: Engine, text: str, depth: int) -> Haystack:
    """Text with a key for a door and a window of each colour. Then each door's is stated again."""

    def encode(words: str) -> list[int]:
        return engine.tokenize(words, add_special=False, parse_special=False)

    random = np.random.default_rng(0)
    locks = [f"{colour} {thing}" for colour in COLOURS for thing in ("door", "window")]
    keys = {str(lock): random.integers(10_000, 100_000) for lock in random.permutation(locks)}
    filler = np.array(encode(text[: 10 * depth])[:depth])
    *parts, last_part = np.array_split(filler[:-SCORED_TOKENS], len(keys) + 1)
    tokens = engine.tokenize("")
    for part, (lock, key) in zip(parts, keys.items(), strict=True):
        tokens += [*part, *encode(f"\n\nThe pass key of the {lock} is {key}. Remember it.\n\n")]
    tokens += [*last_part, *filler[-SCORED_TOKENS:]]
    scored, answers = slice(len(tokens) - SCORED_TOKENS, len(tokens)), []
    for colour in COLOURS:
        tokens += encode(f".\n\nThe pass key of the {colour} door is")
        answer = encode(f" {keys[f'{colour} door']}")
        answers.append(slice(len(tokens), len(tokens) + len(answer)))
        tokens += answer
    return Haystack(list(map(int, tokens)), scored, answers)


def quality(registry: Registry, types: dict[str, Settings], text: str, depth: int) -> str:
    rows, expected = [], None
    for name, settings in types.items():
        with Engine(settings, registry) as engine:
            stack = haystack(engine, text, depth)
            first = stack.scored.start
            logits = engine.logits(stack.tokens[:-1], first=first - 1)
        predicted = log_softmax(logits[:SCORED_TOKENS])
        expected = predicted if expected is None else expected
        kld = (np.exp(expected) * (expected - predicted)).sum(axis=1)
        agreed = expected.argmax(axis=1) == predicted.argmax(axis=1)
        # A key is found if greedy decoding would give every token of it.
        right = logits.argmax(axis=1) == stack.tokens[first:]
        found = [right[key.start - first : key.stop - first].all() for key in stack.answers]
        missed = ", ".join(colour for colour, hit in zip(COLOURS, found, strict=True) if not hit)
        figures = f"{kld.mean():.4f}", f"{np.median(kld):.4f}", f"{agreed.mean():.1%}"
        rows.append([f"`{name}`", *figures, str(sum(found)), missed])
        print(*rows[-1], file=sys.stderr, flush=True)  # Each takes minutes.
    headings = "Cache", "Mean KLD", "Median", "Top-1", f"Keys found, of {len(COLOURS)}", "Missed"
    return markdown_tables.table(headings, rows)


class CopiedPasses(Passes):
    """Passes whose first prefill, which makes the depth, is mostly copies."""

    def prefill(self, count: int) -> None:
        slot, runner = self._slot, cast(PageAccess, self._target.runner)
        if slot.length or count <= READ_TOKENS:
            super().prefill(count)
            return
        super().prefill(READ_TOKENS)
        originals = [runner.read_page(page) for page in slot.pages.settled(READ_TOKENS)]
        slot.pages.seal(count - 1)
        slot.length = count
        for page, data in zip(slot.pages.ids.tolist(), itertools.cycle(originals)):
            runner.write_page(page, data)


@contextlib.contextmanager
def passes_at(registry: Registry, settings: Settings, depth: int) -> Iterator[Passes]:
    assembly = Assembly.load(registry, settings, VERIFIED)
    with assembly.resources:
        blueprint = assembly.fitted.blueprint
        target = Target(blueprint.program, assembly.runner)
        yield CopiedPasses(target, blueprint.sources.model.vocabulary_size, depth)


def speed(registry: Registry, types: dict[str, Settings], depth: int, rounds: int) -> str:
    """Each type takes turns with f16, and a ratio is the median of the rounds'."""

    def turn(passes: Passes) -> list[float]:
        works = (passes.decode, DECODED), (passes.verify, VERIFIED), (passes.prefill, PREFILLED)
        return [passes.rate(work, count) for work, count in works]

    rows = []
    with passes_at(registry, types.pop("f16"), depth) as f16:
        for name, settings in types.items():
            with passes_at(registry, settings, depth) as passes:
                turns = [(turn(passes), turn(f16)) for _ in range(rounds)]
            rows.append([f"`{name}`"])
            for rates, f16_rates in np.transpose(turns, (2, 1, 0)):
                ratio = statistics.median(rates / f16_rates)
                rows[-1] += f"{statistics.median(rates):.1f}", f"{ratio:.2f}x"
    headings = "Cache", "Decode", "Of f16", "Verify", "Of f16", "Prefill", "Of f16"
    return markdown_tables.table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test", choices=("quality", "speed"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, help="for `quality`")
    parser.add_argument("--types", default=TYPES, help="cache types beside f16")
    parser.add_argument("--rounds", type=int, default=5, help="for `speed`")
    parser.add_argument("-d", type=int, default=16384, help="the depth, in tokens")
    parser.add_argument("-t", type=int, default=-1, help="threads")
    args = parser.parse_args()
    if args.test == "quality" and not args.text:
        parser.error("quality needs --text")

    registry = Registry.discover()
    settings = registry.settings(model=args.model, threads=args.t, ctx_size=args.d + 1024)
    types = {}
    for label in ("f16", *args.types.split(",")):
        kind, _, tail = label.partition("/")
        name, _, bits = kind.partition(":")
        own = settings.replace(cache_type_k=name, cache_type_v=name, cache_bits=float(bits or 0))
        types[label] = own.replace(kv_tail_tokens=int(tail)) if tail else own
    if args.test == "quality":
        print(quality(registry, types, read_text(args.text), args.d))
    else:
        print(speed(registry, types, args.d, args.rounds))


if __name__ == "__main__":
    main()
