"""The router: `bee serve` for several models, which load on demand and leave when idle."""

from contextlib import AbstractAsyncContextManager

from bee_core import ConfigError, hookimpl
from bee_core.contracts.options import Settings
from bee_core.contracts.serving import AsgiApp, ServerExtension

from .options import OPTIONS, names_a_model

BEE_CONTRACT = 2


def _stand_in(settings: Settings) -> AbstractAsyncContextManager[AsgiApp] | None:
    if names_a_model(settings):
        if {"models_dir", "models_preset"} & settings.stated - settings.implied:
            raise ConfigError(
                "--models-dir and --models-preset serve several models. Leave out -m and -hf."
            )
        if settings["sleep_idle_seconds"] <= 0:
            return None
    from .app import running

    return running(settings)


@hookimpl
def bee_server_extensions() -> list[ServerExtension]:
    return [ServerExtension("router", options=OPTIONS, stand_in=_stand_in)]
