"""What strategies that run a model share, above all the way from logits to a proposal. Public."""

from __future__ import annotations

from collections.abc import Sequence
from math import log
from typing import Literal

import numpy as np

from .contracts.arrays import Floats, Ints
from .contracts.batch import Rows, Top
from .contracts.errors import ConfigError
from .contracts.strategy import Distributions, DraftRequest, Proposal
from .contracts.weights import ModelFile

DRAWN_CANDIDATES = 32  # A sampled draft comes from this many of the likeliest tokens.
TREE_CANDIDATES = 16  # The most tokens at one depth that a tree may choose from.
_ORDINARY_TOKEN = 1  # In tokenizer.ggml.token_type.
_STREAM = 0xD4AF7  # Keeps the drafts' randomness apart from the target's, which has the same seed.


class Chain:
    """One request's draft, grown by one or more rows of logits at a time.

    `conditional` says that each row was computed from the tokens picked before it.
    """

    def __init__(
        self, request: DraftRequest, temperature: float | Literal["auto"], *, conditional: bool
    ) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.finished = False
        self._conditional = conditional
        self._temperature = request.temperature if temperature == "auto" else temperature
        self._ids: list[Ints] = []
        self._likely: list[Floats] = []
        self._drawn: list[Floats] = []

    @property
    def draws(self) -> bool:
        """Whether its tokens are drawn, and not simply the likeliest."""
        return bool(self._temperature)

    @property
    def candidates(self) -> int:
        if self._temperature:
            return DRAWN_CANDIDATES
        return min(1 + self.request.budget.branches, TREE_CANDIDATES)

    @property
    def needs_probabilities(self) -> bool:
        return bool(self.request.budget.branches or self.request.min_probability)

    def extend(self, top: Top) -> None:
        count = len(top.ids)
        if top.log_total is not None:
            likely = top.values - top.log_total[:, None]
            count = self._likely_rows(likely[:, 0])
            self._likely.append(likely[:count])
        ids = top.ids[:count]
        self._ids.append(ids)
        picked = self._draw(ids, top.values[:count]) if self._temperature else ids[:, 0]
        self.tokens += picked.tolist()
        self.finished = count < len(top.ids) or len(self.tokens) >= self.request.budget.depth

    def proposal(self) -> Proposal | None:
        if not self.tokens:
            return None
        likely = drawn = None
        if self._likely:
            ids, values = np.concatenate(self._ids), np.concatenate(self._likely)
            likely = Distributions(ids, values, self._conditional)
        if self._drawn:
            drawn = Distributions(np.concatenate(self._ids), np.concatenate(self._drawn))
        return Proposal(self.tokens, distributions=likely, drawn_from=drawn)

    def _likely_rows(self, best: Floats) -> int:
        """Rows before the first doubtful one.

        Whether a drawn token is verified must not depend on what was drawn, or the target's
        distribution would be bent. So a row is judged by its likeliest token, and only if
        earlier draws had no say in it: a draft that ends too soon is dropped whole.
        """
        floor = self.request.min_probability
        if not floor or (self._temperature and self._conditional and self.tokens):
            return len(best)
        return int(np.logical_and.accumulate(best >= log(floor)).sum())

    def _draw(self, ids: Ints, values: Floats) -> Ints:
        scaled = (values - values[:, :1]).astype(np.float64) / self._temperature
        scaled = np.maximum(scaled, np.finfo(np.float32).min)
        drawn = scaled - np.log(np.exp(scaled).sum(1, keepdims=True))
        self._drawn.append(drawn.astype(np.float32))
        key = (_STREAM, self.request.seed % 2**64, len(self.request.tokens), len(self.tokens))
        noise = np.random.default_rng(key).gumbel(size=drawn.shape)
        return np.take_along_axis(ids, (drawn + noise).argmax(1)[:, None], 1)[:, 0]


def extend_chains(
    chains: Sequence[Chain], logits: Rows, counts: Sequence[int], token_ids: Ints | None = None
) -> None:
    """Give each chain its next `count` rows. Only the likeliest columns leave the device.

    `token_ids` maps columns to tokens, for a drafter with a smaller vocabulary.
    """
    candidates = max(chain.candidates for chain in chains)
    top = logits.top(candidates, any(chain.needs_probabilities for chain in chains))
    ids = top.ids if token_ids is None else token_ids[top.ids]
    start = 0
    for chain, count in zip(chains, counts, strict=True):
        rows, columns = slice(start, start + count), slice(chain.candidates)
        total = top.log_total[rows] if top.log_total is not None else None
        chain.extend(Top(ids[rows, columns], top.values[rows, columns], total))
        start += count


def check_vocabulary(drafter: ModelFile, target: ModelFile) -> None:
    """Models of one family may differ in their padding and control tokens, and in nothing else."""
    ours, theirs = _ordinary_tokens(drafter), _ordinary_tokens(target)
    if ours != theirs:
        index = min(index for index, _ in ours.items() ^ theirs.items())
        raise ConfigError(
            f"The drafter {drafter.path} has another vocabulary than {target.path.name}: token "
            f"{index} is {ours.get(index)!r:.40} in the one and {theirs.get(index)!r:.40} in the "
            "other. Use a drafter of the target's family."
        )


def _ordinary_tokens(file: ModelFile) -> dict[int, str]:
    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    kinds = file.metadata.get("tokenizer.ggml.token_type")
    if not isinstance(tokens, Sequence) or not isinstance(kinds, np.ndarray | None):
        raise file.damaged("has a vocabulary that is not a list of tokens")
    if kinds is None:
        return dict(enumerate(tokens))
    pairs = enumerate(zip(tokens, kinds.tolist(), strict=False))
    return {index: token for index, (token, kind) in pairs if kind == _ORDINARY_TOKEN}
