"""A block drafter's row does not know the tokens above it. The context hints at which ones fit."""

from collections.abc import Sequence
from math import exp, log, log1p
from sys import maxunicode

import numpy as np

from bee_core.contracts.arrays import Ints

RECALLED_TOKENS = 512
LIFT = 10.0  # In odds. Anything from 6 to 20 does about as well.
LOG_LIFT = log(LIFT)

Row = list[tuple[float, int]]  # Log-probabilities and their tokens, likeliest first.
Pair = tuple[int, int]


class Phrases:
    """The latest tokens, one to a character: searching a string is quicker than indexing them."""

    def __init__(self, context: Ints | Sequence[int]) -> None:
        codes = np.asarray(context[-RECALLED_TOKENS:], "<i4") % maxunicode  # Image rows are -1.
        self._text = codes.tobytes().decode("utf-32-le", "surrogatepass")
        self.last_two: Pair = (-1, -1) if len(codes) < 2 else (int(codes[-2]), int(codes[-1]))

    def favour(self, row: Row, before: Pair) -> Row:
        """`row`, with better odds for the tokens that have followed `before`."""
        followers = self._followers(before)
        share = followers and sum([exp(score) for score, token in row if token in followers])
        if not share:
            return row
        loss = log1p((LIFT - 1) * share)
        lifted = [(score - loss + LOG_LIFT * (token in followers), token) for score, token in row]
        return sorted(lifted, reverse=True)

    def _followers(self, pair: Pair) -> set[int]:
        found, start = set(), -1
        wanted = chr(pair[0] % maxunicode) + chr(pair[1] % maxunicode)
        while (start := self._text.find(wanted, start + 1, -1)) >= 0:
            found.add(ord(self._text[start + 2]))
        return found
