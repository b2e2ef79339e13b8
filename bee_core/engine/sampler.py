"""Choosing the next token, by llama.cpp's chain: bias, penalties, DRY, the filters, temperature.

The chain first runs on a shortlist of the largest logits, which is all that leaves the device,
and again on the whole row if that cannot settle the answer. A device may run the simplest chains on
the row itself. The only randomness is a function of the seed and the position, so a token does not
depend on how many drafts were tried before it.
"""

from __future__ import annotations

import itertools
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from .._sampling import Candidates, NoToken, Undecided, draw, uniform
from ..contracts.arrays import Floats, Ints
from ..contracts.batch import DrawingRows, Rows, Top
from ..contracts.errors import ModelError, RequestError
from ..contracts.model import Vocabulary
from ..contracts.steering import Constraint, MaskConstraint
from .dry import Dry
from .mirostat import Mirostat

LONGEST_SHORTLIST = 128
SPARE = 24  # Listed beyond top-k, in place of those that a penalty or a mask removes.
MANY = 4096  # Candidates.
# Independent streams of randomness at one position.
_DRAW, _ACCEPT, _XTC = range(3)
_TRIES, _DEVICE_TRIES = range(3, 6), range(6, 9)
_NO_BIAS = np.empty(0, np.int32), np.empty(0, np.float32)

Stage = Callable[[Candidates, Ints], None]  # It is given the tokens so far.


class SampledDraft(NamedTuple):
    """A draft token, and the distribution that it was drawn from."""

    token: int
    ids: Ints
    log_probabilities: Floats


class Logits:
    """The logits of one pass, with one shortlist for each row that serves all its samplers."""

    def __init__(self, rows: Rows | None, samplers: Sequence[Sampler], scratch: Candidates) -> None:
        self._rows = rows
        self.scratch = scratch
        self.draw = cast(DrawingRows, rows).draw if hasattr(rows, "draw") else None
        for sampler in samplers:
            sampler.prepare()  # A device is still at work on the pass.
        count = max((sampler.listed for sampler in samplers), default=0)
        totals = any(sampler.needs_total for sampler in samplers)
        self._top = rows.top(count, totals) if rows is not None and count else None

    def numpy(self, rows: Sequence[int]) -> Floats:
        assert self._rows is not None
        return self._rows.take(rows).numpy()

    def top(self, row: int, count: int) -> tuple[Ints, Floats, float]:
        """A row's largest logits, and its log-sum-exp if a sampler needs that, or else NaN."""
        top: Top | None = self._top
        if top is None or count > LONGEST_SHORTLIST:
            assert self._rows is not None
            top, row = self._rows.take([row]).top(count, True), 0
        total = math.nan if top.log_total is None else float(top.log_total[row])
        return top.ids[row, :count], top.values[row, :count], total


class Sampler:
    def __init__(
        self,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        width: int,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        random = settings["seed"] in (-1, 2**32 - 1)  # llama.cpp's two spellings.
        self.seed: int = secrets.randbits(32) if random else settings["seed"]
        self.temperature: float = max(settings["temperature"], 0.0)
        self._constraint = constraint
        self.masking = constraint if isinstance(constraint, MaskConstraint) else None
        self._mask: NDArray[np.uint32] | Exception | None = None
        self._prepared = False
        self._top_logprobs = top_logprobs
        self._mirostat = Mirostat(settings, width) if settings["mirostat"] else None
        self._bias = _bias_table(settings, vocabulary, width)
        self._stages = self._chain(dict(settings), vocabulary, width)
        names = [name for name, _ in self._stages]
        others = any(settings[name] for name in ("min_p", "min_keep", "dynatemp_range"))
        # Top-p, if nothing but a fixed temperature follows it; otherwise 0.
        last = names[-2:] == ["top_p", "temperature"] and not others
        self._last_top_p: float = settings["top_p"] if last else 0
        simplest = ["top_p", "temperature"] if self._last_top_p else ["temperature"]
        self._drawable = not others and names in (simplest, ["bias", *simplest])
        self._forbids = "bias" in names or constraint is not None

        # The shortlist is the same at every step, so drafts and neighbours cannot change the route.
        cuts = [name for name in names if name not in _EDITS]
        first, edited = next(iter(cuts), ""), constraint is not None or cuts != names
        best = {"greedy": 1, "top_k": settings["top_k"], "top_p": 40, "min_p": 40}.get(first, 0)
        count = best + SPARE if best and (edited or first.endswith("_p")) else best
        self._shortlist: int = count if count <= LONGEST_SHORTLIST else 0
        self._uses_total = first == "top_p" and not edited
        self.needs_total = self._uses_total or top_logprobs is not None
        reported = 0 if top_logprobs is None else min(max(top_logprobs, 1), LONGEST_SHORTLIST)
        self.listed: int = max(self._shortlist, reported)

    def prepare(self) -> None:
        """Compute the next token's mask. A fault waits for `choose`, to fail one request alone."""
        if self.masking and not self._prepared:
            try:
                self._mask = self.masking.mask()
            except Exception as fault:
                self._mask = fault
            self._prepared = True

    def choose(self, logits: Logits, row: int, history: Ints, draft: SampledDraft | None) -> int:
        self.prepare()
        if isinstance(mask := self._mask, Exception):
            raise mask
        candidates, constraint = logits.scratch, self._constraint
        restricts = constraint is not None and not self.masking and constraint.active
        total = math.nan
        try:
            if self._shortlist and not restricts:
                ids, values, total = logits.top(row, self._shortlist)
                total = total if self._uses_total else math.nan
                try:
                    candidates.load_shortlist(ids, values, total, mask)
                    return self._sample(candidates, history, draft)
                except Undecided:
                    pass
            if self._drawable and mask is None and not (restricts or draft):
                token = self._draw_on_device(logits, row, len(history))
                if token >= 0:
                    return token
            candidates.load_row(np.ascontiguousarray(logits.numpy([row])[0]), total, mask)
            if constraint is not None and restricts:
                constraint.restrict(candidates.values())
            return self._sample(candidates, history, draft)
        except NoToken:
            if self._forbids and math.isfinite(np.fmax.reduce(logits.numpy([row])[0])):
                raise RequestError(
                    "No token is allowed next. Loosen the grammar or the logit bias."
                ) from None
            raise ModelError(
                "The model's output is not finite, so its weights are probably damaged. Download "
                "the file again, or check this machine with `bee doctor`."
            ) from None

    def advance(self, token: int) -> None:
        self._prepared = False
        if self._constraint:
            self._constraint.advance(token)

    def logprobs(
        self, logits: Logits, row: int, token: int
    ) -> tuple[float | None, tuple[tuple[int, float], ...]]:
        """The model's own log-probability of a token, and its likeliest tokens with theirs."""
        if (count := self._top_logprobs) is None:
            return None, ()
        ids, values, total = logits.top(row, max(count, self.listed))
        tokens, logprobs = ids.tolist(), (values - total).tolist()
        if token in tokens:
            logprob = logprobs[tokens.index(token)]
        else:
            logprob = float(logits.numpy([row])[0, token] - total)
        return logprob, tuple(zip(tokens[:count], logprobs, strict=False))

    def _draw_on_device(self, logits: Logits, row: int, position: int) -> int:
        """By rejection sampling; -1 if the tries run out."""
        if logits.draw is None:
            return -1
        for stream in _DEVICE_TRIES:
            point = uniform(self.seed, position, stream)
            token, ahead = logits.draw(row, self._bias or _NO_BIAS, self.temperature, point)
            if ahead < (self._last_top_p or math.inf):
                return token
        return -1

    def _sample(self, candidates: Candidates, history: Ints, draft: SampledDraft | None) -> int:
        position = len(history)
        for name, stage in self._stages:
            if name == "top_p" and self._last_top_p and not draft and candidates.size > MANY:
                for stream in _TRIES:  # Rejection sampling. After these, the cut is the quicker.
                    point = uniform(self.seed, position, stream)
                    token = candidates.draw_within(self._last_top_p, self.temperature, point)
                    if token >= 0:
                        return token
            stage(candidates, history)
        point = uniform(self.seed, position, _DRAW)
        if draft is None:
            token = candidates.draw(point)
        else:
            token = _accept_or_resample(
                candidates, draft, uniform(self.seed, position, _ACCEPT), point
            )
        if self._mirostat:
            self._mirostat.learn(candidates, token)
        return token

    def _chain(
        self, settings: Mapping[str, Any], vocabulary: Vocabulary, width: int
    ) -> list[tuple[str, Stage]]:
        """The stages that do anything, in order."""
        bias, greedy = self._bias, ("greedy", _keep_one)
        chain: list[tuple[str, Stage]] = [("bias", lambda c, _: c.add(*bias))] if bias else []
        if mirostat := self._mirostat:  # As in llama.cpp, it takes the place of all the rest.
            heat = self.temperature
            return [*chain, ("mirostat", lambda c, _: mirostat.apply(c, heat)) if heat else greedy]
        stages = _edits(settings, vocabulary, width) | _filters(settings, self.seed, width)
        names = [name for name in settings["samplers"] if name in stages]
        if ("top_p", "min_p") in itertools.pairwise(names):
            top_p, min_p, min_keep = (settings[name] for name in ("top_p", "min_p", "min_keep"))
            stages["top_p"] = lambda c, _: c.keep_likely(top_p, min_p, min_keep)
            names.remove("min_p")
        if "temperature" in names and not self.temperature and not settings["dynatemp_range"]:
            names = names[: names.index("temperature")]
            while names and names[-1] not in (*_EDITS, "xtc"):  # The best token survives these.
                names.pop()
            return [*chain, *((name, stages[name]) for name in names), greedy]
        return [*chain, *((name, stages[name]) for name in names)]


_EDITS = ("bias", "penalties", "dry")


def _keep_one(candidates: Candidates, history: Ints) -> None:
    candidates.keep_best(1)


def _edits(settings: Mapping[str, Any], vocabulary: Vocabulary, width: int) -> dict[str, Stage]:
    stages: dict[str, Stage] = {}
    penalties = [settings[f"{kind}_penalty"] for kind in ("repeat", "frequency", "presence")]
    if (last_n := settings["repeat_last_n"]) and penalties != [1, 0, 0]:
        recent = slice(-last_n if last_n > 0 else 0, None)
        stages["penalties"] = lambda c, history: c.penalise(history[recent], *penalties)
    if settings["dry_multiplier"] and settings["dry_penalty_last_n"]:
        stages["dry"] = Dry(settings, vocabulary, width).apply
    return stages


def _filters(settings: Mapping[str, Any], seed: int, width: int) -> dict[str, Stage]:
    min_keep, temperature = settings["min_keep"], max(settings["temperature"], 0.0)

    def xtc(candidates: Candidates, history: Ints) -> None:
        if uniform(seed, len(history), _XTC) < settings["xtc_probability"]:
            candidates.drop_likeliest(settings["xtc_threshold"], min_keep)

    def heat(candidates: Candidates, history: Ints) -> None:
        chosen = temperature
        if spread := settings["dynatemp_range"]:
            entropy, low = candidates.entropy(), max(temperature - spread, 0)
            doubt = min(max(entropy, 0) / math.log(max(candidates.size, 2)), 1)
            chosen = low + (temperature + spread - low) * doubt ** settings["dynatemp_exp"]
        if chosen:
            candidates.divide(chosen)
        else:
            candidates.keep_best(1)

    stages: dict[str, Stage] = {"temperature": heat}
    if settings["top_nsigma"] > 0:
        stages["top_n_sigma"] = lambda c, _: c.keep_within(settings["top_nsigma"])
    if 0 < settings["top_k"] < width:
        stages["top_k"] = lambda c, _: c.keep_best(settings["top_k"])
    if settings["typical_p"] < 1:
        stages["typ_p"] = lambda c, _: c.keep_typical(settings["typical_p"], min_keep)
    if settings["top_p"] < 1:
        stages["top_p"] = lambda c, _: c.keep_likely(settings["top_p"], 0, min_keep)
    if settings["min_p"]:
        stages["min_p"] = lambda c, _: c.keep_likely(1, settings["min_p"], min_keep)
    if settings["xtc_probability"] and settings["xtc_threshold"] <= 0.5:
        stages["xtc"] = xtc
    return stages


def _accept_or_resample(
    candidates: Candidates, draft: SampledDraft, coin: float, point: float
) -> int:
    """Accept a draft with probability min(1, p / q), or draw from max(p - q, 0)."""
    target, ids = candidates.probabilities(), candidates.tokens()
    drafted = np.zeros(max(ids.max(), draft.ids.max(), draft.token) + 1)
    np.add.at(drafted, draft.ids, np.exp(draft.log_probabilities.astype(np.float64)))
    if coin * drafted[draft.token] < target[ids == draft.token].sum():
        return draft.token
    residual = np.maximum(target - drafted[ids], 0)
    return int(ids[draw(residual if residual.any() else target, point)])


def _bias_table(
    settings: Mapping[str, Any], vocabulary: Vocabulary, width: int
) -> tuple[Ints, Floats] | None:
    table: dict[int, float] = {}
    for token, bias in settings["logit_bias"]:
        if token >= width:
            raise RequestError(f"logit_bias names token {token}; this model has 0 to {width - 1}.")
        table[token] = table.get(token, 0.0) + bias
    if settings["ignore_eos"]:
        table |= dict.fromkeys(vocabulary.end_tokens, -math.inf)
    if not table:
        return None
    return np.array(list(table), np.int32), np.array(list(table.values()), np.float32)
