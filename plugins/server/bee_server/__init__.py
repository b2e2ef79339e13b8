"""`bee serve`: an HTTP server that llama-server's clients take for their own."""

from bee_core import hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Settings

from .options import OPTIONS

BEE_CONTRACT = 1


def _run(settings: Settings) -> int:
    from .serve import run

    return run(settings)


@hookimpl
def bee_commands() -> list[Command]:
    return [Command("serve", "Serve a model over HTTP", _run, options=OPTIONS, loads_engine=True)]
