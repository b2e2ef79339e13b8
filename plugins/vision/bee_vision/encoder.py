"""From an image file to a picture in a prompt, doing nothing twice that can cheaply be kept."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np

from bee_core import ModelError, progress
from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Runner
from bee_core.contracts.media import Picture

from .family import EXACT_PIXELS, Family, Size
from .projector import CHANNELS
from .tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image

KEPT_IMAGES = 2  # Resized, and encoded: a new question about the same image skips the tower.
KEPT_SUMMARIES = 1024


@attrs.frozen
class _File:
    digest: bytes
    data: bytes = attrs.field(eq=False, repr=False)


class _Summary(NamedTuple):
    """All that a prompt needs of an image whose rows the prompt cache holds."""

    size: Size
    digest: bytes  # Of the resized pixels, so that a file's format and metadata do not count.


class ImageEncoder:
    """A picture holds only its file, so a long conversation takes no more memory than was sent."""

    def __init__(self, family: Family, runner: Runner) -> None:
        self._family = family
        self._tower = Tower(family, runner)
        self._summaries: dict[bytes, _Summary] = {}  # Each turn of a chat sends every image again.
        self._images = functools.lru_cache(KEPT_IMAGES)(self._read)
        self._embeddings: dict[_File, Floats] = {}  # The latest used is last.

    @staticmethod
    def host_bytes(family: Family, width: int) -> int:
        """Beside the tower's program, for embeddings of this width."""
        projector, patches = family.projector, family.merge**2
        image = family.most_tokens * (patches * projector.patch**2 + width)
        # Pixels, positions with their two blends, and the tower's result.
        view = (
            family.most_view_tokens
            * patches
            * (CHANNELS * projector.patch**2 + (4 + 2 * len(family.tapped)) * projector.width)
        )
        return 4 * (EXACT_PIXELS + (KEPT_IMAGES + 2) * image + view)

    def prepare(self, data: bytes) -> Picture:
        file = _File(hashlib.sha256(data).digest(), data)
        summary = self._summaries.get(file.digest) or self._summarise(file)
        tokens, coordinates = self._family.layout(summary.size)
        steps = functools.partial(self._embed_in_steps, file)

        def embed() -> Floats:
            return next(rows for rows in steps() if rows is not None)

        return Picture(summary.digest, tokens, embed, coordinates, embed_in_steps=steps)

    def _embed_in_steps(self, file: _File) -> Iterator[Floats | None]:
        rows = self._embeddings.pop(file, None)
        if rows is None:
            rows = yield from self._encode(file)
        self._embeddings = dict([*self._embeddings.items(), (file, rows)][-KEPT_IMAGES:])
        yield rows

    def _summarise(self, file: _File) -> _Summary:
        image = self._images(file)
        if len(self._summaries) >= KEPT_SUMMARIES:
            self._summaries.clear()
        summary = self._summaries[file.digest] = _Summary(Size(*image.size), _digest(image))
        return summary

    def _read(self, file: _File) -> Image:
        from .images import read_image  # Late: a run without images never imports Pillow.

        return read_image(file.data, self._family)

    def _encode(self, file: _File) -> Generator[None, None, Floats]:
        views = [(_digest(view), view) for view in self._family.views(self._images(file))]
        distinct, rows = dict(views), {}  # Pages and diagrams repeat a blank tile.
        with progress.bar("Encoding the image", len(distinct)) as advance:
            for digest, view in distinct.items():
                rows[digest] = yield from self._tower.encode(np.asarray(view))
                advance(1)
        embeddings = np.concatenate([rows[digest] for digest, _ in views])
        if not np.isfinite(embeddings).all():
            raise ModelError(
                f"{self._family.projector.file.path} turned the image into NaN or infinity. "
                "Download it again, or try --no-mmproj-offload."
            )
        return embeddings


def _digest(image: Image) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()
