"""One reply, read a piece at a time."""

import weakref
from collections.abc import Callable, Iterator

from .generation import Generation
from .results import Piece, Result


class Stream:
    """What `Engine.stream` returns. Once its pieces have been read, `result` holds the whole."""

    def __init__(self, generation: Generation, wait_for: Callable[[Generation], None]) -> None:
        self._generation = generation
        self._wait_for = wait_for  # Returns once the generation has a piece or is done.
        weakref.finalize(self, generation.cancel)

    def __iter__(self) -> Iterator[Piece]:
        try:
            while (piece := self._next()) is not None:
                yield piece
        finally:
            self.close()

    def __next__(self) -> Piece:
        if (piece := self._next()) is None:
            raise StopIteration
        return piece

    @property
    def result(self) -> Result:
        """The finished reply. Asking for it early runs the reply to its end."""
        while self._next() is not None:
            pass
        assert self._generation.result is not None
        return self._generation.result

    def close(self) -> None:
        """Cancel the request, unless it has ended."""
        self._generation.cancel()

    def _next(self) -> Piece | None:
        generation = self._generation
        self._wait_for(generation)
        if generation.pieces:
            return generation.pieces.popleft()
        if generation.error is not None:
            raise generation.error
        return None
