"""The --spec-dm-* flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from bee_core import ConfigError
from bee_core.contracts.options import Option, Parser, integer, real
from bee_core.contracts.strategy import Budget


def _option(suffix: str, parse: Parser, default: float, summary: str) -> Option:
    return Option((f"--spec-dm-{suffix}",), parse, default, summary, group="speculation")


OPTIONS = (
    _option("probe-interval", integer(1), 16, "fewest plain steps after a probe that failed"),
    _option("probe-fraction", real(0, 1), 0.25, "a shallow probe's share of the greatest depth"),
    _option("explore-interval", integer(0), 12, "steps between larger trials (0: never)"),
    _option("off-dwell", integer(1), 8, "most poor steps in a row before drafting stops"),
    _option("fringe-min", real(0, 1), 0.3, "fringe: acceptance below which drafting stops"),
    _option("fringe-max", real(0, 1), 0.5, "fringe: acceptance that earns the greatest depth"),
    _option("min-reach", integer(0), 3, "fringe: samples needed before going deeper"),
    _option("profit-min", real(0), 0.05, "profit: least gain over plain steps worth drafting for"),
    _option("profit-raise-margin", real(0), 0.02, "profit: gain needed to draft more"),
    _option("profit-lower-margin", real(0), 0.02, "profit: gain needed to draft less"),
    _option("profit-ewma-alpha", real(0.001, 1), 0.05, "profit: weight of the latest draft"),
    _option("profit-min-samples", integer(1, 64), 3, "profit: timings before a cost is trusted"),
    _option("profit-warmup", integer(0), 0, "profit: plain steps timed first (0: min-samples)"),
    _option("profit-baseline-interval", integer(0), 1024, "profit: steps between plain timings"),
    _option("profit-allowance", real(0.001, 1), 0.01, "profit: share of time that probes lose"),
)


@attrs.frozen(kw_only=True)
class Tuning:
    probe_interval: int
    probe_fraction: float
    explore_interval: int
    off_dwell: int
    fringe_min: float
    fringe_max: float
    min_reach: int
    profit_min: float
    profit_raise_margin: float
    profit_lower_margin: float
    profit_ewma_alpha: float
    profit_min_samples: int
    profit_warmup: int
    profit_baseline_interval: int
    profit_allowance: float
    shortest: int  # A shallower draft would be dropped unverified.

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Tuning:
        flags = {each.name.removeprefix("spec_dm_"): settings[each.name] for each in OPTIONS}
        tuning = cls(**flags, shortest=settings.get("spec_draft_n_min", 0))
        if tuning.fringe_min >= tuning.fringe_max:
            raise ConfigError(
                f"--spec-dm-fringe-min is {tuning.fringe_min}, which is not below "
                f"--spec-dm-fringe-max {tuning.fringe_max}. Lower the one or raise the other."
            )
        return tuning

    def probe_depth(self, deepest: int) -> int:
        return min(deepest, max(2, int(deepest * self.probe_fraction)))

    def within(self, depth: int, branches: int, limit: Budget) -> Budget:
        depth = min(max(depth, self.shortest), limit.depth) if depth else 0
        return Budget(depth, min(branches, limit.branches) if depth else 0)

    def explores(self, step: int) -> bool:
        return self.explore_interval > 0 and step % self.explore_interval == 0
