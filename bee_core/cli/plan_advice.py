"""What to run: the context that each recommended cache type allows, and one command line."""

from __future__ import annotations

from ..contracts.options import Settings
from ..planning.fitting import Fitted, Fitter

# Past this, more context is not worth a cache type that loses more, unless it was asked for.
AMPLE_CONTEXT = 65536
_ONLY_FOR_PLANNING = ("memory", "json", "serve", "advice")
# What fitting or this advice may choose.
_FLAGS = {
    "ctx_size": "-c",
    "ubatch_size": "-ub",
    "gpu_layers": "-ngl",
    "n_cpu_moe": "-ncmoe",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
}


def contexts(fitter: Fitter, asked: int) -> dict[str, int]:
    """By cache type, best first: the longest context that fits, up to `asked`. 0 if none does."""
    return {
        name: fitter.varied(**_both(name), ctx_size=asked).longest_context()
        for name in fitter.recommended_cache_types()
    }


def command(typed: Settings, fitter: Fitter, fitted: Fitted, allowed: dict[str, int]) -> list[str]:
    """The line as it was typed, with the least change that fits. Empty if none does."""
    words = {
        name: each
        for name, each in typed.words.items()
        if name not in typed.implied and name not in _ONLY_FOR_PLANNING
    }
    best = _best(typed, fitter, fitted, allowed)
    if best.plan.fits:
        chosen = best.blueprint.settings.replace(ctx_size=best.blueprint.limits.context)
        words |= {n: (flag, str(chosen[n])) for n, flag in _FLAGS.items() if chosen[n] != typed[n]}
    elif remedy := next(fitter.remedies(fitted), None):
        words["remedy"] = tuple(remedy.split())
    else:
        return []
    serves = typed["serve"] or fitted.blueprint.sources.model.embedder
    return ["bee", "serve" if serves else "run", *sum(words.values(), ())]


def _best(typed: Settings, fitter: Fitter, fitted: Fitted, allowed: dict[str, int]) -> Fitted:
    plan, blueprint = fitted.plan, fitted.blueprint
    wanted = typed["ctx_size"] or min(blueprint.sources.model.trained_context, AMPLE_CONTEXT)
    # Where weights page from disk even without a cache, more context would push out more.
    pages = plan.host_bytes - plan.kv_cache.total > plan.room.host
    chose_types = typed.stated & {"cache_type_k", "cache_type_v"}
    if plan.fits and (chose_types or pages or blueprint.limits.context >= wanted):
        return fitted
    name = max(allowed, key=lambda name: min(allowed[name], wanted), default="")
    if not allowed.get(name):
        return fitted
    # Short of what is wanted, fitting chooses a context that leaves memory free.
    return fitter.varied(**_both(name), ctx_size=wanted if allowed[name] >= wanted else 0).fit()


def _both(name: str) -> dict[str, str]:
    return {"cache_type_k": name, "cache_type_v": name}
