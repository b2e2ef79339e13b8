"""Follows a reply through the text that it copies, across the edits that it makes.

Evidence is counted in tokens: the length of the match, plus credit for the copy that an edit
broke off. A match tends to go on for about as long as it has lasted, so evidence sets the length
of a draft, and a chance match of a few tokens costs a row or two.
"""

from typing import NamedTuple

from bee_core.contracts.arrays import Ints

from ._index import Index

DOUBT = 2  # Evidence that earns no draft at all.
SETTLED = 5  # A match of this length is a copy, not chance.
MOST_CREDIT = 12
PATIENCE = 96  # Tokens that an edit may insert or delete and still count as one.
NAME_TOKENS = 4  # The longest replacement that is remembered and applied again.


class Cursor(NamedTuple):
    source: int  # The next token to copy.
    pending: tuple[int, ...] = ()  # The rest of a replacement, which comes first.
    replacing: int | None = None  # The replacement that gave the last token, by its key.


class Break(NamedTuple):
    """Where a copy and its source parted."""

    source: int
    reply: int
    credit: int


class Replacement(NamedTuple):
    old: list[int]
    new: tuple[int, ...]


class Copier:
    def __init__(self) -> None:
        self._index = Index()
        self._tokens: list[int] = []
        self._cursor: Cursor | None = None
        self._matched = 0
        self._credit = 0
        self._break: Break | None = None
        self._replacements: dict[int, Replacement] = {}  # By their first old token.

    def draft(self, tokens: Ints, limit: int) -> list[int]:
        """What probably follows `tokens`, which extend those of the last call."""
        fresh = tokens[len(self._tokens) :]
        self._index.extend(fresh)
        for token in fresh.tolist():
            self._follow(token)
            self._tokens.append(token)
        self._align()
        return self._copy(min(limit, self._matched + self._credit - DOUBT))

    def _next(self, cursor: Cursor) -> tuple[int, Cursor]:
        source, pending, replacing = cursor
        if pending:
            return pending[0], Cursor(source, pending[1:], replacing)
        token = self._tokens[source]
        if token in self._replacements:
            old, new = self._replacements[token]
            if self._tokens[source : source + len(old)] == old:
                return new[0], Cursor(source + len(old), new[1:], token)
        return token, Cursor(source + 1)

    def _copy(self, count: int) -> list[int]:
        cursor, length = self._cursor, len(self._tokens)
        # Drafts join the text for a moment, so that a copy may run on into itself.
        while cursor and len(self._tokens) < length + count and cursor.source < len(self._tokens):
            token, cursor = self._next(cursor)
            if token < 0:  # An image.
                break
            self._tokens.append(token)
        drafts = self._tokens[length:]
        del self._tokens[length:]
        return drafts

    def _follow(self, token: int) -> None:
        if self._cursor is None:
            return
        if self._cursor.source < len(self._tokens):
            expected, after = self._next(self._cursor)
            if token == expected:
                self._settle()
                self._cursor, self._matched = after, self._matched + 1
                return
            if after.replacing is not None:
                self._replacements.pop(after.replacing, None)
        if self._matched >= SETTLED:
            credit = min((self._matched + self._credit) // 2, MOST_CREDIT)
            self._break = Break(self._cursor.source, len(self._tokens), credit)
        self._cursor, self._matched, self._credit = None, 0, 0

    def _settle(self) -> None:
        """Once copying has surely resumed, remember the edit: a renamed thing comes up again."""
        if self._break is None or self._cursor is None or self._matched < SETTLED:
            return
        start, reply_start, _ = self._break
        self._break = None
        stop, reply_stop = self._cursor.source, len(self._tokens)
        while (
            stop > start
            and reply_stop > reply_start
            and self._tokens[stop - 1] == self._tokens[reply_stop - 1]
        ):
            stop, reply_stop = stop - 1, reply_stop - 1
        if stop == start or reply_stop == reply_start:  # A name that only grew or shrank.
            start, reply_start = start - 1, reply_start - 1
        if 0 < stop - start <= NAME_TOKENS and reply_stop - reply_start <= NAME_TOKENS:
            old, new = self._tokens[start:stop], tuple(self._tokens[reply_start:reply_stop])
            self._replacements[old[0]] = Replacement(old, new)

    def _align(self) -> None:
        """Move the cursor if another place has better evidence."""
        self._consider(*self._index.longest(), credit=0)
        if self._break is None:
            return
        source, reply, credit = self._break
        inserted = len(self._tokens) - reply
        if inserted > PATIENCE:
            self._break = None
            return
        place, length = self._index.nearest(source, PATIENCE)
        if length >= 2:
            self._consider(place, length, credit if inserted <= NAME_TOKENS else credit // 2)
        # A single token is evidence only right beside the break.
        place, length = self._index.nearest(source, NAME_TOKENS + 2)
        if length:
            self._consider(place, length, credit // 2)
        elif inserted == 1:
            self._consider(source + 1, 0, credit // 3)

    def _consider(self, place: int, length: int, credit: int) -> None:
        if length + credit > self._matched + self._credit:
            self._cursor, self._matched, self._credit = Cursor(place), length, credit
