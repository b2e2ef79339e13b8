"""Rotary positions: a header and llama.cpp's flags, folded into one `Rope`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from ..contracts.errors import ConfigError, ModelError
from ..contracts.ops import Rope
from ..contracts.options import Option, Parser, choice, integer, real
from ..contracts.weights import ModelFile

FACTORS_TENSOR = "rope_freqs.weight"  # Llama 3 scaling: a divisor for each pair's frequency.
_METHODS = ("none", "linear", "yarn")
_LONGEST_CONTEXT = 2**31 - 1
_LARGEST_FACTOR = 1e6


def _option(flag: str, parse: Parser, default: Any, summary: str) -> Option:
    return Option((flag,), parse, default, summary, group="rope")


# As in llama.cpp, 0 and -1 leave the choice to the model.
OPTIONS = (
    _option(
        "--rope-scaling", choice(*_METHODS), None, "none, linear or yarn, in place of the model's"
    ),
    _option("--rope-scale", real(0, _LARGEST_FACTOR), 0.0, "stretch the context by this factor"),
    _option("--rope-freq-scale", real(0, _LARGEST_FACTOR), 0.0, "the inverse of --rope-scale"),
    _option("--rope-freq-base", real(0), 0.0, "base frequency; 0 is the model's"),
    _option("--yarn-orig-ctx", integer(0, _LONGEST_CONTEXT), 0, "context before YaRN stretches it"),
    _option("--yarn-ext-factor", real(-1, 1), -1.0, "YaRN extrapolation mix; 0 interpolates all"),
    _option("--yarn-attn-factor", real(-1, 100), -1.0, "multiplies YaRN's attention magnitude"),
    _option("--yarn-beta-fast", real(-1), -1.0, "pairs with more turns than this keep their speed"),
    _option(
        "--yarn-beta-slow", real(-1), -1.0, "pairs with fewer turns than this are fully slowed"
    ),
)


@attrs.frozen(kw_only=True)
class Scaling:
    """Slow the rotation by `factor`: for all pairs, or with YaRN for the slow ones alone."""

    factor: float = 1.0
    extrapolation: float = 0.0  # 0 is linear scaling and 1 is YaRN.
    original_context: int = 1
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float = 1.0
    rounded: bool = True  # Whether YaRN's ramp begins and ends on whole pairs.
    log_multiplier: float = 0.0  # How much of YaRN's magnitude the model's weights already hold.

    @property
    def magnitude(self) -> float:
        warming = 0.1 * math.log(self.factor) if self.extrapolation and self.factor > 1 else 0.0
        return self.attention_factor * (1 + warming) / (1 + self.log_multiplier * warming)

    def speeds(self, pairs: int, base: float) -> NDArray[np.float64]:
        """What each pair's frequency is multiplied by."""

        def pair_that_turns(times: float) -> float:
            wavelength = math.log(self.original_context) - math.log(times * 2 * math.pi)
            return pairs * wavelength / math.log(base)

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.rounded:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = np.clip((np.arange(pairs) - float(low)) / max(high - low, 0.001), 0, 1)
        kept = self.extrapolation * (1 - ramp)
        return np.asarray(kept + (1 - kept) / self.factor, np.float64)


def make_rope(
    channels: int,
    base: float,
    *,
    adjacent: bool = False,
    scaling: Scaling | None = None,
    sections: Sequence[int] = (),
) -> Rope:
    """Turn the first `channels` of a head. `sections` counts the pairs of interleaved M-RoPE."""
    pairs = channels // 2
    index = np.arange(pairs)
    scaling = scaling or Scaling()
    frequencies = float(base) ** (-index / pairs) * scaling.speeds(pairs, base)
    axes = np.zeros(pairs, np.uint8)
    for axis, count in enumerate(sections[:3]):  # Time, height and width take turns.
        axes[axis : 3 * count : 3] = axis
    return Rope(frequencies.astype(np.float32), axes, adjacent, scaling.magnitude)


def read_rope(
    file: ModelFile,
    settings: Mapping[str, Any],
    head_dim: int,
    *,
    adjacent: bool = False,
    factors: str = FACTORS_TENSOR,
) -> Rope:
    """A file's RoPE, as changed by the flags in `settings`."""
    channels = file.count("rope.dimension_count", head_dim, minimum=2)
    if channels % 2 or channels > head_dim:
        raise file.damaged(f"has rope.dimension_count = {channels} for heads of {head_dim}")
    rope = make_rope(
        channels,
        _base(file, settings),
        adjacent=adjacent,
        scaling=_scaling(file, settings),
        sections=_sections(file, channels // 2),
    )
    if factors not in file.weights:
        return rope
    divisors = file.weight(factors, channels // 2).floats()
    if not (divisors >= 1 / _LARGEST_FACTOR).all():
        raise file.damaged(f"has factors in {factors} that are not positive")
    return attrs.evolve(rope, frequencies=rope.frequencies / divisors)


def trained_context(file: ModelFile, settings: Mapping[str, Any]) -> int:
    """The longest context that the model knows, with its scaling and the user's."""
    declared = file.count("context_length")
    trained_factor = _header_factor(file)
    original = file.count("rope.scaling.original_context_length", 0, minimum=0)
    scaling = _scaling(file, settings)
    if trained_factor == 1:
        stretched = scaling.original_context * scaling.factor
        longest = max(declared, stretched)
    else:  # Some headers declare the context before scaling, and others the one after.
        longest = max(declared, original * trained_factor) * scaling.factor / trained_factor
    return max(1, min(round(longest), _LONGEST_CONTEXT))


def _base(file: ModelFile, settings: Mapping[str, Any]) -> float:
    if stated := settings.get("rope_freq_base"):
        if stated <= 1:
            raise ConfigError(
                f"--rope-freq-base is {stated}. Use more than 1, or 0 for the model's."
            )
        return float(stated)
    base = file.number("rope.freq_base", 10000.0)
    if base <= 1:
        raise file.damaged(f"has rope.freq_base = {base}, which is out of range")
    return base


def _header_method(file: ModelFile) -> str:
    method = str(file.metadata.get(f"{file.architecture}.rope.scaling.type", "linear"))
    if method not in _METHODS:
        raise ModelError(
            f"{file.path} uses the RoPE scaling {method!r:.40}, which Bee does not run. "
            f"Use a model with one of: {', '.join(_METHODS)}."
        )
    return method


def _header_factor(file: ModelFile) -> float:
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0)) or 1.0
    if not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR:
        raise file.damaged(f"has rope.scaling.factor = {factor}, which is out of range")
    return 1.0 if _header_method(file) == "none" else factor


def _stated_factor(settings: Mapping[str, Any]) -> float:
    """The factor that the flags ask for, or 0."""
    scale, inverse = settings.get("rope_scale"), settings.get("rope_freq_scale")
    if scale and inverse and not math.isclose(scale * inverse, 1, rel_tol=1e-3):
        raise ConfigError(
            f"--rope-scale {scale} and --rope-freq-scale {inverse} disagree. Give only one."
        )
    factor = scale or (1 / inverse if inverse else 0.0)
    if factor and not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR:
        raise ConfigError(f"A RoPE scale of {factor:g} is out of range. Try --rope-scale 4.")
    return float(factor)


def _scaling(file: ModelFile, settings: Mapping[str, Any]) -> Scaling:
    def setting(name: str, default: float) -> float:
        stated = settings.get(name, -1)
        if stated > 0:
            return float(stated)
        value = file.number(f"rope.scaling.{name}", default)
        if value > _LARGEST_FACTOR:
            raise file.damaged(f"has rope.scaling.{name} = {value}, which is out of range")
        return value if value > 0 else default

    factor = _stated_factor(settings) or _header_factor(file)
    method = settings.get("rope_scaling") or _header_method(file)
    if settings.get("rope_scaling") == "yarn" and factor == 1 and not _stated_factor(settings):
        raise ConfigError(
            "--rope-scaling yarn does nothing without a factor, and the model names none. "
            "Add one, such as --rope-scale 4."
        )
    extrapolation = settings.get("yarn_ext_factor", -1)
    # Like llama.cpp, leave a header's yarn_attn_factor aside: converters fill it from two
    # settings that mean different things.
    stated_magnitude = settings.get("yarn_attn_factor", -1)
    magnitude = setting("attn_factor", 1.0) * (stated_magnitude if stated_magnitude > 0 else 1.0)
    return Scaling(
        factor=1.0 if settings.get("rope_scaling") == "none" else factor,
        extrapolation=float(method == "yarn") if extrapolation < 0 else extrapolation,
        original_context=settings.get("yarn_orig_ctx")
        or file.count("rope.scaling.original_context_length", 0, minimum=0)
        or file.count("context_length"),
        beta_fast=setting("yarn_beta_fast", 32.0),
        beta_slow=setting("yarn_beta_slow", 1.0),
        attention_factor=magnitude,
        rounded=bool(file.number("rope.scaling.yarn_truncate", True)),
        log_multiplier=setting("yarn_log_multiplier", 0.0),
    )


def _sections(file: ModelFile, pairs: int) -> list[int]:
    sections = file.metadata.get(f"{file.architecture}.rope.dimension_sections")
    if sections is None:
        return []
    counts = np.asarray(sections)
    if (
        counts.dtype.kind not in "iu"
        or counts.shape not in ((3,), (4,))
        or (counts < 0).any()
        or sum(counts[:3].tolist()) != pairs
    ):
        raise file.damaged(f"has rope.dimension_sections that do not add up to {pairs} pairs")
    return [int(count) for count in counts]
