"""Shell completion. The shell asks `bee` each time, so plugins and models are always current."""

from collections.abc import Iterable, Sequence
from importlib.resources import files

from bee_core import hookimpl
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Option, Settings, choice, switch, text
from bee_core.contracts.stores import stored_models
from bee_core.plugins.registry import Registry

BEE_CONTRACT = 2

SHELLS = ("bash", "zsh", "fish")
FILES = ""  # As a candidate: the shell should offer files too.


def candidates(registry: Registry, words: Sequence[str]) -> list[str]:
    """What the last word, which may be empty, could become."""
    *before, begun = words
    found = _following(registry, before, begun.startswith("-"))
    return [word for word in dict.fromkeys(found) if word.startswith(begun) or word == FILES]


def _following(registry: Registry, before: list[str], wants_flag: bool) -> Iterable[str]:
    names = [name.split() for name in registry.commands]
    if longer := [name for name in names if name[: len(before)] == before != name]:
        return (name[len(before)] for name in longer)
    command = registry.commands.get(" ".join(before[:2])) or registry.commands.get(before[0])
    if command is None:
        return ()
    options = [*command.options, *(registry.options.values() if command.loads_engine else ())]
    if command.name == "serve":
        options += [option for each in registry.extensions.values() for option in each.options]
    flags = {flag: each for each in options for flag in (*each.flags, *each.negations)}
    option = flags.get(before[-1]) if before[-1].startswith("-") else None
    if option and option.parse is not switch:
        return _values(registry, option.name)
    if wants_flag:
        return [*flags, "--help", "--help-all"]
    first = before == command.name.split() and (command.loads_engine or before == ["models", "rm"])
    return _values(registry, "model" if first else "")


def _values(registry: Registry, option: str) -> Iterable[str]:
    if option == "model":
        names = (model.name for model in stored_models(registry.stores.values()))
        return [*(name for name in names if name.isprintable() and " " not in name), FILES]
    known: dict[str, Iterable[str]] = {
        **{
            f"cache_type_{layers}": ["auto", *registry.codecs]
            for layers in ("k", "v", "k_swa", "v_swa")
        },
        "backend": ["auto", *registry.backends],
        "spec_type": ["auto", "none", *registry.strategies],
        "spec_dm_controller": registry.controllers,
    }
    return known.get(option, [FILES])


def _print_script(settings: Settings) -> int:
    print((files(__name__) / "scripts" / f"bee.{settings['shell']}").read_text(), end="")
    return 0


def _print_candidates(settings: Settings) -> int:
    for word in candidates(Registry.discover(), settings["words"]):
        print(word)
    return 0


@hookimpl
def bee_commands() -> list[Command]:
    shell = Option(("shell",), choice(*SHELLS), None, ", ".join(SHELLS))
    words = Option(("words",), text, (), "those after `bee`, up to the cursor", repeatable=True)
    return [
        Command("completion", "Print a shell's completion script", _print_script, options=(shell,)),
        Command("complete", "Say what a word may become", _print_candidates, options=(words,)),
    ]
