"""How far one set of logits strays from another, over chunks of a text."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import attrs
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.errors import BeeError, RequestError
from ..contracts.model import Vocabulary
from ..engine.engine import Engine

ROWS = 16  # Of logits, worked on at a time.

Chunks = Sequence[Sequence[int]]


@attrs.frozen
class Divergence:
    """KL divergences from the baseline are in nats, one for each scored token."""

    mean_kld: float
    median_kld: float
    p999_kld: float
    top1: float  # The share of tokens at which both favour the same next one.
    perplexity: float


def split_text(vocabulary: Vocabulary, text: str, size: int, count: int) -> list[list[int]]:
    """Up to `count` chunks of `size` tokens, or all with -1. Each has a BOS if one is due."""
    lead = [token for token in vocabulary.encode("") if token == vocabulary.bos][:1]
    tokens = vocabulary.encode(text, add_special=False, parse_special=False)
    step = size - len(lead)
    starts = range(0, len(tokens) - step + 1, step)
    if not starts:
        raise RequestError(
            f"The text has {len(tokens)} tokens, fewer than one chunk of {size}. "
            "Use a longer text, or lower --ctx-size."
        )
    return [lead + tokens[at : at + step] for at in (starts if count < 0 else starts[:count])]


class Baseline:
    """An engine's predictions over the second half of each chunk, where the cache matters most.

    They take gigabytes with a large vocabulary, so they wait in `store`: see `temporary_store`.
    """

    def __init__(
        self,
        engine: Engine,
        chunks: Chunks,
        store: IO[bytes],
        advance: Callable[[float], None] = lambda chunks: None,
    ) -> None:
        self._chunks, self._store, self._advance = chunks, store, advance
        surprises = []
        for predicted, surprise in self._predict(engine):
            surprises.append(surprise)
            try:
                store.write(predicted.tobytes())
                store.flush()
            except OSError as fault:
                raise _no_room(fault) from None
        self.itself = Divergence(0.0, 0.0, 0.0, 1.0, _perplexity(surprises))

    def compare(self, engine: Engine) -> Divergence:
        self._store.seek(0)
        divergences, agreements, surprises = [], [], []
        for predicted, surprise in self._predict(engine):
            expected = np.frombuffer(self._store.read(predicted.nbytes), np.float32)
            expected = expected.reshape(predicted.shape)
            divergences.append((np.exp(expected) * (expected - predicted)).sum(axis=1))
            agreements.append(expected.argmax(axis=1) == predicted.argmax(axis=1))
            surprises.append(surprise)
        kld = np.maximum(np.concatenate(divergences), 0)  # Rounding can leave it just below.
        median, p999 = np.quantile(kld, [0.5, 0.999]).tolist()
        top1 = float(np.concatenate(agreements).mean())
        return Divergence(float(kld.mean()), median, p999, top1, _perplexity(surprises))

    def _predict(self, engine: Engine) -> Iterator[tuple[Floats, Floats]]:
        """Rows of log-probabilities, and how surprising each row's true next token is."""
        for chunk in self._chunks:
            first = len(chunk) // 2
            logits, following = engine.logits(chunk[:-1], first=first), chunk[first + 1 :]
            for at in range(0, len(logits), ROWS):
                rows = log_softmax(logits[at : at + ROWS])
                yield rows, -rows[np.arange(len(rows)), following[at : at + ROWS]]
            self._advance(1)


def temporary_store() -> IO[bytes]:
    """A file that vanishes when closed, however the process ends."""
    try:
        return tempfile.TemporaryFile()
    except OSError as fault:
        raise _no_room(fault) from None


def _no_room(fault: OSError) -> BeeError:
    return BeeError(
        f"Cannot keep the f16 predictions in a temporary file: {fault.strerror}. "
        "Lower --chunks, or set TMPDIR to a folder with more room."
    )


def log_softmax(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise BeeError("The model gave logits that are not finite. Download or convert it again.")
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), np.float32)


def _perplexity(surprises: list[Floats]) -> float:
    return float(np.exp(min(np.concatenate(surprises).mean(dtype=np.float64), 700)))
