"""Choosing the next token, by llama.cpp's chain: bias, penalties, DRY, the filters, temperature.

The only randomness is a function of the seed and the position, so a token does not depend on
how many drafts were tried before it.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..contracts.arrays import Floats, Ints
from ..contracts.batch import Rows
from ..contracts.errors import ModelError, RequestError
from ..contracts.model import Vocabulary
from ..contracts.steering import Constraint
from ..host_rows import HostRows
from . import _sampling

MOST_FROM_DEVICE = 64  # Backends pick this many candidates without a copy of the whole row.
_DRAW, _ACCEPT = 0, 1  # Independent streams of randomness at one position.


class Candidates(NamedTuple):
    ids: Ints
    logits: Floats  # Descending.


class SampledDraft(NamedTuple):
    """A draft token, and the distribution that it was drawn from."""

    token: int
    ids: Ints
    log_probabilities: Floats


class Logits:
    """The logits of one pass, and the largest of each row for the samplers that need no more."""

    def __init__(self, rows: Rows | None, samplers: Sequence[Sampler]) -> None:
        self._rows = rows
        listed = max((sampler.shortlist for sampler in samplers), default=0)
        self.top = rows.top(listed) if rows is not None and listed else None

    def numpy(self, rows: Sequence[int]) -> Floats:
        assert self._rows is not None
        return self._rows.take(rows).numpy()


class Sampler:
    def __init__(
        self,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        width: int,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self._top_logprobs = top_logprobs
        self._settings = dict(settings)
        self._constraint = constraint
        random = settings["seed"] in (-1, 2**32 - 1)  # llama.cpp's two spellings.
        self.seed: int = secrets.randbits(32) if random else settings["seed"]
        self.temperature: float = max(settings["temperature"], 0.0)
        self._bias = _bias_table(settings, vocabulary, width)
        self._penalties = [
            settings[f"{kind}_penalty"] for kind in ("repeat", "frequency", "presence")
        ]
        self._penalised = settings["repeat_last_n"] != 0 and self._penalties != [1, 0, 0]
        dry = settings["dry_multiplier"] and settings["dry_penalty_last_n"]
        self._dry = _Dry(settings, vocabulary) if dry else None
        self._count = 1 if not self.temperature else min(max(settings["top_k"], 0) or width, width)
        # Bans alone, as with ignore_eos, are met by a longer shortlist.
        only_bans = self._bias and np.isneginf(self._bias[1]).all()
        self._banned = frozenset(self._bias[0].tolist() if self._bias and only_bans else ())
        edits = (self._bias and not only_bans) or self._penalised or self._dry
        listed = self._count + len(self._banned)
        self._listed = 0 if edits or listed > min(MOST_FROM_DEVICE, width) else listed

    @property
    def shortlist(self) -> int:
        """How many of the largest raw logits decide the next token; 0 if it takes the whole row."""
        return 0 if self._constraint and self._constraint.active else self._listed

    def shortlisted(self, ids: Ints, logits: Floats) -> Candidates:
        """The top k, from at least `shortlist` of a row's largest logits."""
        if not self._banned:
            return Candidates(ids[: self._count], logits[: self._count])
        allowed = [rank for rank, token in enumerate(ids.tolist()) if token not in self._banned]
        return Candidates(ids[allowed[: self._count]], logits[allowed[: self._count]])

    def candidates(self, logits: Floats, history: Ints) -> Candidates:
        """Edit a whole row of logits, and keep the top k."""
        logits = logits.copy()
        if self._bias:
            logits[self._bias[0]] += self._bias[1]
        if self._penalised:
            recent = _last(history, self._settings["repeat_last_n"])
            _sampling.penalise(logits, recent, *self._penalties)
        if self._dry:
            self._dry.apply(logits, history)
        if self._constraint:
            self._constraint.restrict(logits)
        top = HostRows(logits[None]).top(self._count)
        if top.values[0, 0] == -math.inf and (self._bias or self._constraint):
            raise RequestError("No token is allowed next. Loosen the grammar or the logit bias.")
        return Candidates(top.ids[0], top.values[0])

    def choose(self, logits: Logits, row: int, history: Ints, draft: SampledDraft | None) -> int:
        if (top := logits.top) is not None and 0 < self.shortlist <= top.ids.shape[1]:
            candidates = self.shortlisted(top.ids[row], top.values[row])
        else:
            candidates = self.candidates(logits.numpy([row])[0], history)
        return self.draw(candidates, len(history), draft)

    def advance(self, token: int) -> None:
        if self._constraint:
            self._constraint.advance(token)

    def logprobs(
        self, logits: Logits, row: int, token: int
    ) -> tuple[float | None, tuple[tuple[int, float], ...]]:
        if (count := self._top_logprobs) is None:
            return None, ()
        whole = HostRows(logits.numpy([row]))
        top = whole.top(max(count, 1), log_total=True)
        assert top.log_total is not None
        total = float(top.log_total[0])
        best = zip(
            top.ids[0, :count].tolist(), (top.values[0, :count] - total).tolist(), strict=True
        )
        return float(whole.values[0, token]) - total, tuple(best)

    def draw(self, candidates: Candidates, position: int, draft: SampledDraft | None = None) -> int:
        ids, logits = candidates
        if not math.isfinite(logits[0]):
            raise ModelError(
                "The model's output is not finite, so its weights are probably damaged. Download "
                "the file again, or check this machine with `bee doctor`."
            )
        if not self.temperature:
            return int(ids[0])
        settings = self._settings
        weights = _sampling.weigh(
            np.fmax(logits, -np.inf),  # NaN becomes -inf.
            settings["typical_p"],
            settings["top_p"],
            settings["min_p"],
            self.temperature,
            settings["min_keep"],
        )
        if draft is not None:
            accepted, weights = self._residual(ids, weights, draft, position)
            if accepted:
                return draft.token
        return int(ids[_sampling.draw(weights, _sampling.uniform(self.seed, position, _DRAW))])

    def _residual(
        self, ids: Ints, target: NDArray[np.float64], draft: SampledDraft, position: int
    ) -> tuple[bool, NDArray[np.float64]]:
        """Accept a draft with probability min(1, p / q), or give max(p - q, 0) to draw from."""
        drafted = np.zeros(max(ids.max(), draft.ids.max(), draft.token) + 1)
        np.add.at(drafted, draft.ids, np.exp(draft.log_probabilities.astype(np.float64)))
        point = _sampling.uniform(self.seed, position, _ACCEPT)
        accepted = point * drafted[draft.token] < target[ids == draft.token].sum()
        residual = np.maximum(target - drafted[ids], 0)
        return bool(accepted), residual if residual.any() else target


class _Dry:
    """Penalises the token that would extend a repeat, the more the longer the repeat."""

    def __init__(self, settings: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._multiplier, self._base = settings["dry_multiplier"], settings["dry_base"]
        self._allowed, self._window = settings["dry_allowed_length"], settings["dry_penalty_last_n"]
        breakers = settings["dry_sequence_breakers"]
        breakers = breakers[breakers.index("none") + 1 :] if "none" in breakers else breakers
        self._breakers = [text.encode(errors="replace") for text in breakers if text]
        self._overlap = max(map(len, self._breakers), default=0)
        # Beyond this power the penalty would overflow a float32.
        self._highest_power = int(60 / math.log(self._base)) if self._base > 1 else 0
        self._scanned = self._last_break = 0
        self._tail = b""

    def apply(self, logits: Floats, history: Ints) -> None:
        self._scan(history)
        longest = min(len(history) - self._last_break, self._allowed + self._highest_power)
        if longest < self._allowed:
            return
        recent = _last(history, self._window)
        for token, length in _sampling.repeat_lengths(recent, self._allowed, longest).items():
            if not any(breaker in self._piece(token) for breaker in self._breakers):
                logits[token] -= self._multiplier * self._base ** (length - self._allowed)

    def _scan(self, history: Ints) -> None:
        """Find the last token that completes a breaker, which may span tokens."""
        for index in range(self._scanned, len(history) if self._breakers else 0):
            text = self._tail + self._piece(int(history[index]))
            if any(b in text[max(0, len(self._tail) - len(b) + 1) :] for b in self._breakers):
                self._last_break = index + 1
            self._tail = text[-self._overlap :]
        self._scanned = len(history)

    def _piece(self, token: int) -> bytes:
        known = 0 <= token < len(self._vocabulary)
        return self._vocabulary.piece(token, special=True) if known else b""


def _last(history: Ints, count: int) -> Ints:
    return history if count < 0 else history[-count:]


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
