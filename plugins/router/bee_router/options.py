"""The router's flags, and which of the server's its models inherit."""

from functools import partial

from bee_core.contracts.options import Option, Settings, integer, real, switch, text

# fmt: off
_router = partial(Option, group="several models")
OPTIONS = (
    _router(("--models-dir",), text, None, "serve the models in this folder too, by name"),
    _router(("--models-preset",), text, None, "an INI file of flags for each model"),
    _router(("--models-max",), integer(0), 4, "most models loaded at once; 0 is no limit"),
    _router(("--models-memory-margin",), integer(0), 0,
            "MiB that must stay free for a model to load beside others"),
    _router(("--models-autoload",), switch, True, "load a model when a request names it",
            negations=("--no-models-autoload",)),
    _router(("--sleep-idle-seconds",), real(-1), -1,
            "free a model's memory after so long without a request; -1 is never"),
)
# fmt: on

# They concern the server that clients reach, not the models' own behind it.
NOT_INHERITED = frozenset(
    (
        *(option.name for option in OPTIONS),
        *("host", "port", "api_prefix", "api_key", "api_key_file", "cors_origins"),
        *("ssl_key_file", "ssl_cert_file", "log_file", "log_timestamps", "log_colors"),
    )
)


def names_a_model(settings: Settings) -> bool:
    """A model from the settings file gives way to a folder or presets on the command line."""
    named = {name for name in ("model", "hf_repo") if settings[name]}
    several = {"models_dir", "models_preset"} & settings.stated - settings.implied
    return bool(named - settings.implied if several else named)


def inherited(settings: Settings, *, implied: bool) -> list[str]:
    """Words of the variables and the settings file, or else those of the command line."""
    left_out = NOT_INHERITED
    if not names_a_model(settings):
        left_out |= {"model", "hf_repo", "hf_file", "alias"}
    return [
        word
        for name, words in settings.words.items()
        if name not in left_out and (name in settings.implied) == implied
        for word in words
    ]
