"""One reply, read a piece at a time."""

import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

from ..contracts.errors import BeeError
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


class AsyncStream:
    """What `Engine.astream` returns. Once its pieces have been read, `result` holds the whole.

    Steps run on the event loop's default executor, one to a job, so many streams share few threads.
    """

    def __init__(
        self,
        submit: Callable[[], Generation],
        step_unless: Callable[[Callable[[], bool]], None],
    ) -> None:
        self._results: list[Result] = []
        self._pieces = _pieces(submit, step_unless, self._results)

    def __aiter__(self) -> AsyncIterator[Piece]:
        return self._pieces

    async def __anext__(self) -> Piece:
        return await anext(self._pieces)

    @property
    def result(self) -> Result:
        if not self._results:
            raise BeeError("This stream has no result yet. Read its pieces first.")
        return self._results[0]

    async def aclose(self) -> None:
        """Cancel the request, unless it has ended."""
        await self._pieces.aclose()


async def _pieces(
    submit: Callable[[], Generation],
    step_unless: Callable[[Callable[[], bool]], None],
    results: list[Result],
) -> AsyncGenerator[Piece, None]:
    import asyncio  # Late: whoever gets here has imported it, and others need not wait for it.

    # Shielded, or a request that is cancelled while its prompt is prepared would be queued unowned.
    submitted = asyncio.ensure_future(asyncio.to_thread(submit))
    try:
        generation = await asyncio.shield(submitted)
        while not generation.done or generation.pieces:
            if generation.pieces:
                yield generation.pieces.popleft()
            else:
                await asyncio.to_thread(
                    step_unless, lambda: generation.done or bool(generation.pieces)
                )
        if generation.error is not None:
            raise generation.error
    finally:
        with contextlib.suppress(BeeError):  # It was refused, or its engine is closed.
            generation = await submitted
            generation.cancel()
            while not generation.done:  # So that its slot is free when this returns.
                await asyncio.to_thread(step_unless, lambda: generation.done)
            if generation.result is not None:
                results.append(generation.result)
