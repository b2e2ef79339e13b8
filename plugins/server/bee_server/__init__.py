"""`bee serve`: an HTTP server that llama-server's clients take for their own."""

from bee_core import hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Settings
from bee_core.contracts.serving import AsgiApp, ServerExtension

from .options import OPTIONS

BEE_CONTRACT = 2


def _run(settings: Settings) -> int:
    from .serve import run

    return run(settings)


def _page_routes(settings: Settings, server: AsgiApp) -> dict[str, AsgiApp]:
    from .rendering import route

    return {"POST /page/render": route.handle} if settings["webui"] else {}


@hookimpl
def bee_server_extensions() -> list[ServerExtension]:
    return [ServerExtension("chat-page", routes=_page_routes)]


@hookimpl
def bee_commands() -> list[Command]:
    serve = Command(
        "serve",
        "Serve a model over HTTP",
        _run,
        options=OPTIONS,
        loads_engine=True,
        examples=(
            "bee serve -m model.gguf -c 32k -ctk q8_0 -ctv q8_0",
            "bee serve -hf OWNER/REPO:Q4_K_M --host 0.0.0.0 --api-key KEY",
            "bee serve --models-dir ~/models",
        ),
        common=(
            *("--model", "--hf-repo", "--ctx-size", "--cache-type-k", "--cache-type-v"),
            *("--host", "--port", "--api-key", "--models-dir"),
        ),
    )
    return [serve]
