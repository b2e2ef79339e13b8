"""`bee` commands in processes of their own, so that no model's crash is the router's."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import httpx

from bee_core import BeeError
from bee_core.logs import get_logger

log = get_logger("router")

_POLL_SECONDS = 0.02


class ProcessError(BeeError):
    """A command ended badly. The message is its own last error, if it gave one."""

    def __init__(self, status: int, said: str) -> None:
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        super().__init__(said or f"Its process ended ({cause}). See the server's log.")
        self.status = status


async def output_of(*words: str) -> bytes:
    async with _started(words, stop_timeout=0) as process:
        assert process.stdout is not None
        output, said = await asyncio.gather(process.stdout.read(), _last_error(process, None))
        if status := await process.wait():
            raise ProcessError(status, said)
        return output


class ModelServer:
    """One model's `bee serve`, on a socket that only this user can reach."""

    def __init__(self, name: str, process: asyncio.subprocess.Process, socket: Path) -> None:
        limits = httpx.Limits(max_connections=None)
        transport = httpx.AsyncHTTPTransport(uds=str(socket), verify=False, limits=limits)
        self.client = httpx.AsyncClient(
            transport=transport, base_url="http://localhost", timeout=None, trust_env=False
        )
        self._process = process
        self._log = asyncio.create_task(_last_error(process, name))

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, name: str, words: Sequence[str], socket: Path, stop_timeout: float
    ) -> AsyncIterator[ModelServer]:
        """Entered once the model has loaded."""
        async with _started(["serve", *words, "--host", str(socket)], stop_timeout) as process:
            server = cls(name, process, socket)
            try:
                while not await server._healthy():
                    if process.returncode is not None:
                        raise await server.failure()
                    await asyncio.sleep(_POLL_SECONDS)
                yield server
            finally:
                socket.unlink(missing_ok=True)
                await server.client.aclose()

    async def failure(self) -> ProcessError:
        """Wait for the process to end by itself."""
        return ProcessError(await self._process.wait(), await asyncio.shield(self._log))

    async def _healthy(self) -> bool:
        try:
            return (await self.client.get("/health")).is_success
        except httpx.TransportError:
            return False


@contextlib.asynccontextmanager
async def _started(
    words: Sequence[str], stop_timeout: float
) -> AsyncIterator[asyncio.subprocess.Process]:
    # The words hold all that the variables and the settings file said.
    environment = {name: value for name, value in os.environ.items() if name[:6] != "LLAMA_"}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "bee_router.child", *words),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=environment | {"BEE_SETTINGS": os.devnull},
        start_new_session=True,  # Ctrl-C is for the router, which lets replies finish.
        limit=1 << 24,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError, asyncio.CancelledError):
            process.terminate()
            await asyncio.wait_for(process.wait(), stop_timeout)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _last_error(process: asyncio.subprocess.Process, name: str | None) -> str:
    """Read its log to the end. Under a `name`, the lines go on into the router's."""
    assert process.stderr is not None
    said = ""
    async for raw in process.stderr:
        line = raw.decode(errors="replace").rstrip()
        level, _, message = line.partition(": ")
        if level not in ("warning", "error"):
            level, message = "info", line
        said = message if level == "error" else ""
        if name and message and not message.startswith(("Listening on", "Finishing the replies")):
            getattr(log, level)(f"[{name}] {message}")
    return said
