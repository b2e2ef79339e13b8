"""`bee dflash train`: make a drafter for a target that has none. PyTorch is imported late."""

import importlib.util

from bee_core import ConfigError
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Option, Settings, choice, integer, real, switch, text

WEIGHT_TYPES = ("q4_0", "q5_0", "q8_0", "f16")


def _run(settings: Settings) -> int:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError("Training needs PyTorch, the `train` extra. Run: pip install torch")
    from .job import run

    return run(settings)


COMMAND = Command(
    "dflash train",
    "Train a DFlash drafter on a model's own answers",
    _run,
    options=(
        Option(("--model", "-m"), text, None, "the target's GGUF file"),
        Option(("--hf-repo", "-hf"), text, None, "the target as USER/REPO[:QUANT]"),
        Option(("--output", "-o"), text, None, "the drafter's GGUF file"),
        Option(("--prompts",), text, (), "more prompts: JSON lines or plain", repeatable=True),
        Option(("--minutes",), real(0.001), 25.0, "time budget, earlier runs included"),
        Option(("--conversations",), integer(0), 0, "stop making data at this many (0: by time)"),
        Option(("--steps",), integer(-1), -1, "training steps (-1: by time)"),
        Option(("--type",), choice(*WEIGHT_TYPES), "q5_0", f"one of {', '.join(WEIGHT_TYPES)}"),
        Option(("--layers",), integer(0, 16), 0, "the drafter's layers (0: by the target's)"),
        Option(("--block-size",), integer(2, 64), 16, "the longest draft, plus one"),
        Option(("--length",), integer(64, 8192), 512, "tokens in a conversation"),
        Option(("--batch-size",), integer(0), 0, "lines of --length in a step (0: by the device)"),
        Option(("--device",), choice("auto", "cpu", "cuda"), "auto", "auto, cpu or cuda"),
        Option(("--seed", "-s"), integer(0, 2**32 - 1), 0, "of the data and the first weights"),
        Option(("--json",), switch, False, "report as JSON"),
    ),
)
