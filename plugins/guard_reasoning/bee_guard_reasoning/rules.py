"""The guard's settings, and how they must agree with one another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Rules:
    min_tokens: int
    window: int
    max_period: int
    min_coverage: int
    check_interval: int
    interventions: int

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Rules:
        return cls(**{name: settings[f"reasoning_loop_{name}"] for name in attrs.fields_dict(cls)})

    def fault(self) -> str:
        """Why a check could never fire with these, or nothing if it can."""
        for name, value, least, source in (
            ("window", self.window, self.min_coverage, "min_coverage"),
            ("min_tokens", self.min_tokens, self.min_coverage, "min_coverage"),
            ("window", self.window, 3 * self.max_period, "max_period"),
        ):
            if value < least:
                return (
                    f"reasoning_loop_{name} is {value}. Raise it to {least}, or "
                    f"lower reasoning_loop_{source}."
                )
        return ""
