"""`bee eval`: what cache types cost in quality, against f16, on a text of the user's choice."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .. import progress
from ..contracts.codec import PAGE_TOKENS
from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, integer, text
from ..logs import get_logger
from . import terminal

if TYPE_CHECKING:
    from ..plugins.registry import Registry
    from .divergence import Chunks

log = get_logger("eval")

CHUNK_TOKENS = 2048
# Far beyond the coarsest type that ships, at about 0.2 and 80%.
RUINOUS_KLD, RUINOUS_TOP1 = 0.5, 0.7
Row = dict[str, Any]


def _run(settings: Settings) -> int:
    from ..plugins.registry import Registry
    from . import eval_report

    plot = None if settings["plot"] is None else eval_report.check_plot(Path(settings["plot"]))
    pairs = _pairs(settings["cache_type_k"], settings["cache_type_v"])
    registry = Registry.discover()
    settings, chunks = _prepare(registry, settings, pairs)
    baseline, rows = _measure(registry, settings, chunks, pairs)
    if settings["json"]:
        terminal.print_json(rows if len(rows) > 1 else rows[0])
    else:
        print(eval_report.table(baseline, rows))
    for row in rows:
        _warn_if_ruinous(row)
    if plot:
        title = f"{Path(settings['model']).stem}: {len(chunks)} x {len(chunks[0]):,} tokens"
        eval_report.plot(plot, title, baseline, rows)
    return 0


def _warn_if_ruinous(row: Row) -> None:
    if row["mean_kld"] <= RUINOUS_KLD and row["top1"] >= RUINOUS_TOP1:  # NaN passes neither.
        return
    log.warning(
        f"-ctk {row['cache_type_k']} -ctv {row['cache_type_v']} is unfit for this model: it "
        f"changes {1 - row['top1']:.0%} of the likeliest tokens, with a mean KL divergence of "
        f"{row['mean_kld']:.2f}. Use a type with more bits, for the keys first."
    )


def _pairs(key_list: str, value_list: str) -> list[tuple[str, str]]:
    """Lists pair up in order. A single type goes with every type of the other list."""
    keys, values = ([name.strip() for name in each.split(",")] for each in (key_list, value_list))
    if len(keys) == 1 or len(values) == 1:
        return [(key, value) for key in keys for value in values]
    if len(keys) != len(values):
        raise ConfigError(
            f"--cache-type-k lists {len(keys)} types and --cache-type-v {len(values)}. "
            "They pair up in order: give as many of each, or just one of either."
        )
    return list(zip(keys, values, strict=True))


def _with_cache(settings: Settings, pair: tuple[str, str]) -> Settings:
    return settings.replace(cache_type_k=pair[0], cache_type_v=pair[1])


def _prepare(
    registry: Registry, settings: Settings, pairs: list[tuple[str, str]]
) -> tuple[Settings, Chunks]:
    """Split the text, and refuse whatever would fail later, before any weight loads."""
    from ..files import read_text
    from ..planning.blueprint import Blueprint
    from ..planning.sources import Sources
    from ..plugins.negotiation import AUTO, choose_backend
    from .divergence import split_text

    if not settings["file"]:
        raise ConfigError("Name a text to measure on: bee eval -m MODEL -f TEXT -ctk TYPE.")
    corpus, count = read_text(settings["file"]), settings["chunks"]
    for name in (name for pair in pairs for name in pair if name != AUTO):
        registry.find(registry.codecs, name, "cache type")
    sources = Sources.open(registry, _with_cache(settings, pairs[0]))
    size = settings["ctx_size"] or min(CHUNK_TOKENS, sources.model.trained_context)
    if size < 3 or count == 0:
        raise ConfigError(f"{count} chunks of {size} tokens score nothing. Raise --chunks or -c.")
    local = sources.settings.replace(ctx_size=size, parallel=1, hf_repo=None, spec_draft_hf=None)
    settings = attrs.evolve(local, stated=local.stated | {"ctx_size"})
    backend = choose_backend(registry, settings)
    for pair in pairs:
        Blueprint.draw(sources, _with_cache(settings, pair), backend)

    chunks = split_text(sources.vocabulary, corpus, size, count)
    if len(chunks) < count and "chunks" in settings.stated:
        log.warning(f"The text fills only {len(chunks)} of the {count} chunks.")
    if size - 2 < PAGE_TOKENS + settings["kv_tail_tokens"]:
        log.warning(
            f"Chunks of {size} tokens fit the exact window, so every type will equal f16. "
            "Raise --ctx-size or lower --kv-tail-tokens."
        )
    return settings, chunks


def _measure(
    registry: Registry, settings: Settings, chunks: Chunks, pairs: list[tuple[str, str]]
) -> tuple[Row, list[Row]]:
    from ..engine.engine import Engine
    from .divergence import Baseline, Divergence, temporary_store

    def row(engine: Engine, found: Divergence) -> Row:
        types = {name: engine.settings[name] for name in ("cache_type_k", "cache_type_v")}
        return {**types, **attrs.asdict(found), "cache_bytes": engine.plan.kv_cache.total}

    exact = ("f16", "f16")
    others = [pair for pair in dict.fromkeys(pairs) if pair != exact]
    passes = len(chunks) * (1 + len(others))
    with temporary_store() as store, progress.bar("Scoring chunks", passes) as advance:
        all_exact = settings.replace(cache_type_k_swa=None, cache_type_v_swa=None)
        with Engine(_with_cache(all_exact, exact), registry) as engine:
            baseline = Baseline(engine, chunks, store, advance)
            rows = {exact: row(engine, baseline.itself)}
        for pair in others:
            with Engine(_with_cache(settings, pair), registry) as engine:
                rows[pair] = row(engine, baseline.compare(engine))
    beside = {f"f16_{name}": rows[exact][name] for name in ("perplexity", "cache_bytes")}
    return rows[exact], [rows[pair] | beside for pair in pairs]


COMMAND = Command(
    name="eval",
    summary="Measure cache types against f16; -ctk and -ctv take comma lists",
    run=_run,
    options=(
        Option(("--file", "-f"), text, None, "the text to measure on; - is stdin"),
        Option(("--chunks",), integer(-1), 2, "chunks of -c tokens (2048); -1 is all"),
        Option(("--plot",), text, None, "draw divergence against bytes, to FILE.png"),
        terminal.JSON,
    ),
    loads_engine=True,
)
