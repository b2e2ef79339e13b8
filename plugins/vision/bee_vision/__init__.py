"""Images in prompts: a projector's tower turns patches into rows for the language model."""

from functools import partial

from bee_core import ConfigError, hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.media import MediaContext, MediaPlan, MediaType
from bee_core.contracts.options import Option, Settings, integer, switch, text

BEE_CONTRACT = 2

_TOKENS = integer(-1, 16384)  # As in llama.cpp, 0 and -1 leave the choice to the model.

# fmt: off
_vision = partial(Option, group="vision")
OPTIONS = (
    _vision(("--mmproj", "-mm"), text, None, "the model's projector, for images"),
    _vision(("--mmproj-auto",), switch, True, "load the projector, which -hf fetches too",
            negations=("--no-mmproj", "--no-mmproj-auto")),
    _vision(("--mmproj-offload",), switch, True, "run the projector on the model's GPU",
            negations=("--no-mmproj-offload",)),
    _vision(("--image-min-tokens",), _TOKENS, -1, "enlarge images to so many tokens"),
    _vision(("--image-max-tokens",), _TOKENS, -1, "shrink images to so many tokens"),
)
CONVERT_OPTIONS = (
    Option(("source",), text, None, "a folder with a SmolVLM checkpoint", group="convert"),
    Option(("--outfile", "-o"), text, None, "default: mmproj-NAME-F16.gguf", group="convert"),
)
# fmt: on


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
    return [
        MediaType("vision", "images, for Gemma 4, Qwen 3.5 and later, Qwen3-VL and SmolVLM", _plan)
    ]


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return OPTIONS


@hookimpl
def bee_commands() -> list[Command]:
    summary = "Convert a checkpoint's projector to a GGUF file"
    return [Command("mmproj", summary, _convert, options=CONVERT_OPTIONS)]
