"""A prompt as rows: token ids, with pictures spliced in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from ..contracts.arrays import Floats, Ints
from ..contracts.batch import text_coordinates
from ..contracts.media import Picture
from ..contracts.prompt_store import Keys


@attrs.define(eq=False)
class Prompt:
    """What `Engine.prepare` returns. Its length and `tokens` are public, and the rest is not."""

    tokens: Ints  # -1 where a picture supplies the row.
    keys: Keys  # What the prompt cache compares: the token, or a negative hash of the picture.
    coordinates: Ints  # [rows, 3]
    pictures: tuple[tuple[int, Picture], ...] = ()  # Each with its first row.
    is_chat: bool = attrs.field(default=False, kw_only=True)  # The chat template wrote it.
    _embedded: dict[int, Floats] = attrs.field(factory=dict)  # By the picture's first row.

    @classmethod
    def join(cls, parts: Sequence[Sequence[int] | Picture]) -> Prompt:
        tokens, keys, coordinates, pictures = [], [], [], []
        row = position = 0
        for part in parts:
            ids = np.asarray(part.tokens if isinstance(part, Picture) else part, np.int32)
            key, offsets = ids.astype(np.int64), text_coordinates(np.arange(len(ids)))
            if isinstance(part, Picture):
                pictures.append((row, part))
                key[ids < 0] = -1 - (int.from_bytes(part.digest[:8]) >> 2)
                offsets = offsets if part.coordinates is None else part.coordinates
            tokens.append(ids)
            keys.append(key)
            coordinates.append(offsets + position)
            row += len(ids)
            position += int(offsets.max(initial=-1)) + 1
        joined = np.concatenate(coordinates).astype(np.int32)
        return cls(np.concatenate(tokens), np.concatenate(keys), joined, tuple(pictures))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def shift(self) -> int:
        """RoPE position minus cache index, for the tokens that follow the prompt."""
        return int(self.coordinates.max(initial=-1)) + 1 - len(self)

    def followed_by(self, tokens: Ints) -> Prompt:
        if not len(tokens):
            return self
        positions = np.arange(len(tokens)) + (len(self) + self.shift)
        return attrs.evolve(
            self,
            tokens=np.concatenate([self.tokens, tokens]),
            keys=np.concatenate([self.keys, tokens]),
            coordinates=np.concatenate([self.coordinates, text_coordinates(positions)]),
        )

    def without_last(self) -> Prompt:
        return attrs.evolve(
            self, tokens=self.tokens[:-1], keys=self.keys[:-1], coordinates=self.coordinates[:-1]
        )

    def encode_pictures(self, start: int, stop: int) -> Iterator[bool]:
        """Do the work of `embeddings` ahead of it, with a True at each pause."""
        for first, picture, _ in self._pictures_in(start, stop):
            if first not in self._embedded and picture.embed_in_steps:
                for rows in picture.embed_in_steps():
                    if rows is None:
                        yield True
                    else:
                        self._embedded[first] = rows

    def embeddings(self, start: int, stop: int) -> Floats | None:
        """The pictures' rows in a range. A picture is kept encoded only until its last row."""
        found = []
        for first, picture, inside in self._pictures_in(start, stop):
            if first not in self._embedded:
                self._embedded[first] = picture.embed()
            found.append(self._embedded[first][inside])
            if inside[-1]:
                del self._embedded[first]
        return np.concatenate(found) if found else None

    def _pictures_in(
        self, start: int, stop: int
    ) -> Iterator[tuple[int, Picture, NDArray[np.bool_]]]:
        """Each with its first row, and which of its embedded rows are in the range."""
        for first, picture in self.pictures:
            rows = first + np.flatnonzero(picture.tokens < 0)
            if (inside := (rows >= start) & (rows < stop)).any():
                yield first, picture, inside


def shared_length(first: Keys, second: Keys) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length
