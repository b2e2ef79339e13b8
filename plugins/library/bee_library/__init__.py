"""The model library: `bee models`, and names for the models that are on this machine."""

from bee_core import hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Option, switch, text
from bee_core.contracts.stores import ModelStore

from . import commands, stores

BEE_CONTRACT = 2


@hookimpl
def bee_model_stores() -> list[ModelStore]:
    return [
        ModelStore("bee", stores.own),
        ModelStore("huggingface", stores.hugging_face),
        ModelStore("ollama", stores.ollama),
        ModelStore("lmstudio", stores.lm_studio),
    ]


@hookimpl
def bee_commands() -> list[Command]:
    as_json = Option(("--json",), switch, False, "print the result as JSON")
    repository = Option(("repo",), text, None, "OWNER/NAME[:QUANT] on Hugging Face")
    name = Option(("name",), text, None, "a name from `bee models list`")
    return [
        Command(
            "models list", "List the models on this machine", commands.show, options=(as_json,)
        ),
        Command("models pull", "Download a model", commands.pull, options=(repository,)),
        Command("models rm", "Delete a model that Bee fetched", commands.remove, options=(name,)),
    ]
