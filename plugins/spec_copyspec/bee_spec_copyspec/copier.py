"""Follows a reply through the text that it copies, across the edits that it makes.

Evidence is counted in tokens: the length of the match, plus credit for the copy that an edit
broke off. A match tends to go on for about as long as it has lasted, so evidence sets the length
of a draft, and a chance match of a few tokens costs a row or two.

Edits repeat: a name is changed everywhere, a tool call escapes every newline, a listing's line
numbers are all dropped. So short edits are remembered, and drafts make them too.
"""

from typing import NamedTuple

from bee_core.contracts.arrays import Ints

from ._index import Index

DOUBT = 2  # Evidence that earns no draft at all.
SETTLED = 5  # A match of this length is a copy, not chance.
RESUMED = 2  # The same, beside the break in a long copy.
MOST_CREDIT = 12
PATIENCE = 96  # Tokens that an edit may insert or delete and still count as one.
SHORT_EDIT = 8  # The most tokens on either side of an edit that is remembered.
FRAGILE = 2  # Drafts stop before a token that was missed this often in a row.

Run = tuple[int, ...]


class Cursor(NamedTuple):
    source: int  # The next token to copy.
    pending: Run = ()  # The rest of a replacement, which comes first.
    replaced: Run = ()  # What gave way to the last token, if that was part of a replacement.


class Break(NamedTuple):
    """Where a copy and its source parted."""

    source: int
    reply: int
    credit: int


class Copier:
    def __init__(self) -> None:
        self._index = Index()
        self._tokens: list[int] = []
        self._cursor: Cursor | None = None
        self._matched = 0
        self._credit = 0
        self._break: Break | None = None
        self._replacements: dict[int, dict[Run, Run]] = {}  # Old to new, by the first old token.
        self._misses: dict[int, int] = {}
        self._last_edit = (1, 1)  # Tokens deleted and inserted.
        self._habit = False  # The edit before that one had the same shape.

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
        source, pending, replaced = cursor
        if pending:
            return pending[0], Cursor(source, pending[1:], replaced)
        token = self._tokens[source]
        if replacements := self._replacements.get(token):
            for stop in range(min(source + SHORT_EDIT, len(self._tokens)), source, -1):
                old = tuple(self._tokens[source:stop])
                if new := replacements.get(old):
                    return new[0], Cursor(stop, new[1:], old)
        return token, Cursor(source + 1)

    def _copy(self, count: int) -> list[int]:
        cursor, length = self._cursor, len(self._tokens)
        # Drafts join the text for a moment, so that a copy may run on into itself.
        while cursor and len(self._tokens) < length + count and cursor.source < len(self._tokens):
            token, cursor = self._next(cursor)
            if token < 0 or self._misses.get(token, 0) >= FRAGILE:  # Below 0 is an image.
                break
            self._tokens.append(token)
        drafts = self._tokens[length:]
        del self._tokens[length:]
        return drafts

    def _follow(self, token: int) -> None:
        if self._cursor is None:
            return
        source, reply = self._cursor.source, len(self._tokens)
        if self._break and self._is_copying():
            self._remember(self._break, source, reply)
            self._break = None
        if source < reply:
            expected, after = self._next(self._cursor)
            if token == expected:
                self._misses.pop(token, None)
                self._cursor, self._matched = after, self._matched + 1
                return
            if self._break is None and self._is_copying():
                self._misses[expected] = self._misses.get(expected, 0) + 1
            if old := after.replaced:  # The break is where the replacement began.
                new = self._replacements[old[0]].pop(old, ())
                source = after.source - len(old)
                reply -= max(0, len(new) - len(after.pending) - 1)
        if self._break is None and (self._matched >= SETTLED or self._credit):
            credit = min(self._matched // 2 + self._credit, MOST_CREDIT)
            self._break = Break(source, reply, credit)
        self._cursor, self._matched, self._credit = None, 0, 0

    def _is_copying(self) -> bool:
        sure = self._credit >= MOST_CREDIT // 2
        return self._matched >= (RESUMED if sure else SETTLED)

    def _remember(self, edit: Break, stop: int, reply_stop: int) -> None:
        tokens, start, reply_start = self._tokens, edit.source, edit.reply
        while (
            stop > start and reply_stop > reply_start and tokens[stop - 1] == tokens[reply_stop - 1]
        ):
            stop, reply_stop = stop - 1, reply_stop - 1
        if stop < start or max(stop - start, reply_stop - reply_start) > SHORT_EDIT:
            return
        shape = stop - start, reply_stop - reply_start
        self._last_edit, self._habit = shape, shape == self._last_edit
        if 0 in shape:  # A name that only grew or shrank is known by its stem.
            start, reply_start = start - 1, reply_start - 1
        old, new = tuple(tokens[start:stop]), tuple(tokens[reply_start:reply_stop])
        self._replacements.setdefault(old[0], {})[old] = new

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
        if inserted > SHORT_EDIT + 1:
            credit //= 2
        place, length = self._index.nearest(source, PATIENCE)
        if length >= 2:
            self._consider(place, length, credit)
        # A single token is evidence only right beside the break.
        place, length = self._index.nearest(source, SHORT_EDIT + 2)
        if length:
            self._consider(place, length, credit * 2 // 3)
        elif inserted == self._last_edit[1]:
            self._consider(source + self._last_edit[0], 0, credit if self._habit else credit // 2)

    def _consider(self, place: int, length: int, credit: int) -> None:
        if length + credit > self._matched + self._credit:
            self._cursor, self._matched, self._credit = Cursor(place), length, credit
