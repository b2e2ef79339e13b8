"""Images in prompts: a projector's tower turns patches into rows for the language model."""

from bee_core import ConfigError, hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.media import MediaContext, MediaPlan, MediaType
from bee_core.contracts.options import Option, Settings, integer, switch, text

BEE_CONTRACT = 1

_TOKENS = integer(-1, 16384)  # As in llama.cpp, 0 and -1 leave the choice to the model.


def _plan(context: MediaContext) -> MediaPlan | None:
    settings = context.settings
    if not settings["mmproj_auto"] or not (settings["mmproj"] or settings["hf_repo"]):
        return None
    from .planning import plan

    return plan(context)


def _convert(settings: Settings) -> int:
    from .convert import run_command

    if not settings["source"]:
        raise ConfigError("Name a checkpoint's folder: bee mmproj DIR -o FILE.")
    print(run_command(settings["source"], settings["outfile"]))
    return 0


@hookimpl
def bee_media_encoders() -> list[MediaType]:
    return [MediaType("vision", "images, for Qwen 3.5, Qwen 3.6 and SmolVLM", _plan)]


@hookimpl
def bee_options() -> list[Option]:
    return [
        Option(("--mmproj", "-mm"), text, None, "the model's projector, for images", "vision"),
        Option(
            ("--mmproj-auto",),
            switch,
            True,
            "load the projector, which -hf fetches with the model",
            "vision",
            negations=("--no-mmproj", "--no-mmproj-auto"),
        ),
        Option(
            ("--mmproj-offload",),
            switch,
            True,
            "run the projector on the model's GPU",
            "vision",
            negations=("--no-mmproj-offload",),
        ),
        Option(("--image-min-tokens",), _TOKENS, -1, "enlarge images to so many tokens", "vision"),
        Option(("--image-max-tokens",), _TOKENS, -1, "shrink images to so many tokens", "vision"),
    ]


@hookimpl
def bee_commands() -> list[Command]:
    options = (
        Option(("source",), text, None, "a folder with a SmolVLM checkpoint", "convert"),
        Option(("--outfile", "-o"), text, None, "default: mmproj-NAME-F16.gguf", "convert"),
    )
    return [Command("mmproj", "Convert a checkpoint's projector to a GGUF file", _convert, options)]
