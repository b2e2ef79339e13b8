"""Ollama's API, translated to the server's own routes. It serves one model, or the router's."""

from collections.abc import Mapping

from bee_core import hookimpl
from bee_core.contracts.options import Option, Settings, switch
from bee_core.contracts.serving import AsgiApp, ServerExtension

BEE_CONTRACT = 2

OPTION = Option(
    ("--ollama-api",), switch, True, "offer Ollama's routes", negations=("--no-ollama-api",)
)


def _routes(settings: Settings, server: AsgiApp) -> Mapping[str, AsgiApp]:
    if not settings["ollama_api"]:
        return {}
    from .routes import routes

    return routes(settings, server)


@hookimpl
def bee_server_extensions() -> list[ServerExtension]:
    return [ServerExtension("ollama", options=(OPTION,), routes=_routes)]
