"""What to run: the context that each recommended cache type allows, and one command line."""

from __future__ import annotations

from typing import NamedTuple

from ..contracts.options import Settings
from ..planning.fitting import Fitted, Fitter

# Past this, more context is not worth a cache type that loses more, unless it was asked for.
AMPLE_CONTEXT = 65536
_ONLY_FOR_PLANNING = ("memory", "json", "serve", "advice")


class Choice(NamedTuple):
    cache_type: str
    context: int  # The stated one if it fits, or else what leaves memory free. 0 if none fits.
    longest: int


def choices(fitter: Fitter, stated: int) -> list[Choice]:
    """Best quality first, each with the `stated` context or as much as it allows."""
    found = []
    for name in fitter.recommended_cache_types():
        types = {"cache_type_k": name, "cache_type_v": name, "fit": True}
        unstated = fitter.varied(**types, ctx_size=0)
        each = fitter.varied(**types, ctx_size=stated).fit()
        if stated and not each.plan.fits:
            each = unstated.fit()
        context = each.blueprint.limits.context if each.plan.fits else 0
        found.append(Choice(name, context, max(context, unstated.longest_context())))
    return found


def command(typed: Settings, fitter: Fitter, fitted: Fitted, options: list[Choice]) -> list[str]:
    """The line as it was typed, with the least change that fits. Empty if none does."""
    trained = fitted.blueprint.sources.model.trained_context
    wanted = typed["ctx_size"] or min(trained, AMPLE_CONTEXT)
    context = fitted.blueprint.limits.context
    best = max(options, key=lambda choice: min(choice.context, wanted), default=Choice("", 0, 0))
    chose_types = typed.stated & {"cache_type_k", "cache_type_v"}
    words = {
        name: each
        for name, each in typed.words.items()
        if name not in typed.implied and name not in _ONLY_FOR_PLANNING
    }
    if fitted.plan.fits and (chose_types or context >= min(wanted, best.context)):
        words["ctx_size"] = ("-c", str(context))
    elif best.context:
        words["ctx_size"] = ("-c", str(best.context))
        words |= {f"cache_type_{side}": (f"-ct{side}", best.cache_type) for side in "kv"}
    elif remedy := next(fitter.remedies(fitted), None):
        words["remedy"] = tuple(remedy.split())
    else:
        return []
    return ["bee", "serve" if typed["serve"] else "run", *sum(words.values(), ())]
