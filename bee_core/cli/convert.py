"""`bee convert`: write a GGUF from a safetensors checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, choice, text
from ..files import expanded, resolved
from ..loading.weight_types import CONVERSION_TYPES

_TYPES = [name.lower() for name in CONVERSION_TYPES]


def _run(settings: Settings) -> int:
    from ..loading.convert import check_output, convert
    from ..loading.hub import fetch_checkpoint

    source, weight_type = settings["source"], settings["type"]
    local = expanded(source)
    name = resolved(local).name
    output = Path(settings["outfile"] or f"{name}-{weight_type.upper()}.gguf")
    check_output(output)
    if os.path.isdir(local):  # noqa: PTH112 - pathlib's raises for an unreadable parent.
        folder = local
    elif os.path.lexists(local) or "/" not in source or source.startswith(("/", ".", "~")):
        raise ConfigError(
            f"{source} is not a folder. Pass the one that holds config.json and the safetensors, "
            "or a repository as OWNER/NAME."
        )
    else:
        folder = fetch_checkpoint(source)
    convert(folder, output, weight_type, name=name)
    print(output)
    return 0


COMMAND = Command(
    name="convert",
    summary="Convert a safetensors checkpoint to a GGUF file",
    run=_run,
    options=(
        Option(("source",), text, None, "a local folder, or OWNER/NAME on Hugging Face"),
        Option(("--outfile", "-o", "--output"), text, None, "the file to write, or NAME-TYPE.gguf"),
        Option(
            ("--type", "--outtype"),
            lambda value: choice(*_TYPES)(str(value).lower()),
            "q8_0",
            f"the weight type: {', '.join(_TYPES)}",
        ),
    ),
)
