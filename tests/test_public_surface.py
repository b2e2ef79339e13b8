"""What was released keeps working: a removal or a stricter signature fails, an addition passes.

public_surface.txt has a line for each promise. `python tests/test_public_surface.py` adds what is
new, and never takes a line out.
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import tempfile
from pathlib import Path

import pytest

import bee_core.contracts
from bee_core import Engine
from bee_core.cli import terminal
from bee_core.cli.main import main
from bee_core.logs import get_logger
from bee_core.plugins.registry import HOOKS, Registry
from bee_core.testing.tiny_models import write_tiny_model

PINNED = Path(__file__).with_name("public_surface.txt")

WHOLE_MODULES = (
    *("", ".hookspecs", ".drafting", ".host_rows", ".logs", ".page_parts", ".progress"),
    *(".files", ".builtin.cpu.codec_abi", ".models.builder", ".models.decoder"),
    *(".planning", ".models.rewriting", ".loading.convert_model", ".loading.companions"),
    *(".testing.conformance", ".testing.emulation", ".testing.page_kernels"),
    *(f".contracts.{module.name}" for module in pkgutil.iter_modules(bee_core.contracts.__path__)),
)
SINGLE_NAMES = {
    ".loading.convert": ["check_output", "convert"],
    ".loading.hub": ["fetch_model"],
    ".loading.model_files": ["read_json"],
    ".loading.safetensors_file": ["open_safetensors"],
    ".text.chat_template": ["ChatTemplate"],
    ".loading.gguf_file": ["open_gguf"],
    ".loading.model_folders": ["models_in"],
    ".planning.download": ["download"],
    ".models.rope": ["make_rope"],
    ".plugins.registry": ["Registry"],
    ".text.tokenizer": ["Tokenizer"],
    ".testing.driver": ["Driver", "Feed", "drive"],
    ".testing.reference": ["REFERENCE"],
    ".testing.tiny_models": ["tiny_model", "write_tiny_model"],
}
# Callers are handed these and never make them. Their other members are the engine's.
PARTLY_PUBLIC = {
    "ChatTemplate": "from_file render",
    "Generation": "cancel counters done error max_tokens pieces prompt result seed settings slot",
    "Prompt": "__len__ tokens",
    "Registry": "discover settings " + " ".join(table for table, _ in HOOKS.values()),
    "Stream": "__iter__ __next__ close result",
}
KEYED_BY_WHAT_IS_INSTALLED = {"backends", "contexts", "matrix", "offers", "reports"}
SPECIAL_METHODS = {"__add__", "__enter__", "__exit__", "__len__"}


def signature(function):
    """As in `(a, b=, *, c=, **)`: all that a call depends on."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.name == "self":
            continue
        if each.kind is each.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        name = "_" if each.kind is each.POSITIONAL_ONLY else each.name
        stars = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**"}
        words.append(stars.get(each.kind, name + "=" * (each.default is not each.empty)))
    return f"({', '.join(words)})"


def accepts(now, then):
    """Whether every call that fitted the signature `then` means the same to `now`."""

    def parts(text):
        words = [word for word in text.strip("()").split(", ") if word]
        end = next((n for n, word in enumerate(words) if word.startswith("*")), len(words))
        names = [word.rstrip("=") for word in words]
        required = {word for word in words if word[0] != "*" and word[-1] != "="}
        return names[:end], set(names) - {"*"}, required

    (places, names, required), (old_places, old_names, old_required) = parts(now), parts(then)
    in_order = (
        places == old_places if "*args" in old_names else places[: len(old_places)] == old_places
    )
    return in_order and names >= old_names and required <= old_required


def own_names(module):
    """Those of `__all__`, or else those that it defines rather than imports."""
    if hasattr(module, "__all__"):
        return module.__all__
    imported = {
        alias.asname or alias.name
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    return [name for name in vars(module) if name not in imported and not name.startswith("_")]


def members(kind, instance):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bee_core")]
    names = {name for base in ours for name in vars(base)} | set(getattr(instance, "__dict__", ()))
    if kind.__name__ in PARTLY_PUBLIC:
        return names & set(PARTLY_PUBLIC[kind.__name__].split())
    return {name for name in names if not name.startswith("_") or name in SPECIAL_METHODS}


def python_surface(model):
    with Engine.load(model, backend="cpu", threads=1) as engine:
        samples = [engine, engine.submit("x"), bee_core.ContextOverflowError(2, 1), get_logger("x")]
    instances = {type(sample): sample for sample in samples}
    yield from (f"Engine.plan.{name}" for name in (*engine.plan.items(), "items", "total", "fits"))
    yield from (f"Generation.counters.{name}" for name in members(type(samples[1].counters), None))
    for suffix in (*WHOLE_MODULES, *SINGLE_NAMES):
        module = importlib.import_module(f"bee_core{suffix}")
        for name in SINGLE_NAMES.get(suffix) or own_names(module):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name), instances)


def describe(path, thing, instances):
    if not inspect.isclass(thing) or not thing.__module__.startswith("bee_core"):
        yield path + (signature(thing) if inspect.isfunction(inspect.unwrap(thing)) else "")
        return
    handed_out = thing.__name__ in PARTLY_PUBLIC or getattr(thing, "_is_protocol", False)
    takes_arguments = inspect.isfunction(thing.__init__) or issubclass(thing, tuple)
    yield path + (signature(thing) if takes_arguments and not handed_out else "")
    for name in members(thing, instances.get(thing)):
        member = getattr(thing, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{path}.{name}" + (signature(member) if is_method else "")


def flags(owner, options):
    for option in options:
        takes = "" if option.parse is bee_core.contracts.options.switch else " VALUE"
        yield from (f"flag {owner}: {flag}{takes}" for flag in (*option.flags, *option.negations))
        yield from (f"variable {name}" for name in option.variables)
        if option.per_request:
            yield f"request option {option.name}"


def plugin_surface():
    """What core and the plugins of this repository offer. Others may be installed too."""
    packages = Path(__file__).parent.parent.glob("plugins/*/bee_*/__init__.py")
    registry = Registry.discover(
        [importlib.import_module(each.parent.name) for each in packages], installed=False
    )
    yield from flags("engine", registry.options.values())
    yield from flags("logging", terminal.OPTIONS)
    for name, command in registry.commands.items():
        yield from flags(name, command.options)
        if command.loads_engine:
            yield f"flag {name}: the engine's"
    for table, _ in HOOKS.values():
        if table != "options":
            keys = getattr(registry, table)
            yield from (f"{table} {' on '.join(k) if table == 'kernels' else k}" for k in keys)
    for strategy in registry.strategies.values():
        yield from (f"strategies {alias}" for alias in strategy.aliases)


def json_surface(model):
    text = model.with_suffix(".txt")
    text.write_text("one two three " * 9)
    engine = ("-m", model, "--backend", "cpu", "-t", 1, "-c", 96, "--log-disable")
    drafting = ("--spec-type", "copyspec", "--no-spec-dm-adaptive", "--max-tokens", 4)
    for label, words in {
        "run": ("run", *engine, "-p", "x", "-n", 2),
        "plan": ("plan", *engine),
        "bench": ("bench", *engine, "-p", 2, "-n", 0, "--verify", 0),
        "bench --prompts": ("bench", *engine, "--prompts", text, *drafting, "-c", 256),
        "eval": ("eval", *engine, "-f", text, "--chunks", 1, "-ctk", "q8_0"),
        "doctor": ("doctor", *engine, "--only", "rms-norm"),
        "plugins": ("plugins",),
    }.items():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main([*map(str, words), "--json"]) == 0
        yield from (f"json {label}: {path}" for path in key_paths(json.loads(out.getvalue())))


def key_paths(value, prefix=""):
    if isinstance(value, list) and value:
        yield from key_paths(value[0], f"{prefix}[].")
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        if key not in KEYED_BY_WHAT_IS_INSTALLED:
            yield from key_paths(inner, prefix + key + "." * isinstance(inner, dict))


def route_surface():
    from bee_server import app

    methods = {"POST": (*app.GENERATING, *app.POSTED), "GET": (*app.PUBLIC, *app.FETCHED)}
    for method, groups in methods.items():
        yield from (f"route {method} {path}" for paths in groups for path in paths.split())


def surface(model):
    return {*python_surface(model), *plugin_surface(), *json_surface(model), *route_surface()}


def with_signatures(lines):
    return [(name, bracket + rest) for name, bracket, rest in (x.partition("(") for x in lines)]


def broken(pinned, present):
    now = dict(with_signatures(present))
    return [
        name + then
        for name, then in with_signatures(pinned)
        if name not in now or (then and not (now[name] and accepts(now[name], then)))
    ]


def test_everything_that_was_released_is_still_there(tmp_path):
    present = surface(write_tiny_model(tmp_path / "model.gguf"))
    assert broken(PINNED.read_text().splitlines(), present) == []


@pytest.mark.parametrize(
    ("function", "holds"),
    [
        (lambda a, b=0, *, c=0: 0, True),
        (lambda a, b=0, d=0, *, c=0, e=0: 0, True),
        (lambda a=0, b=0, c=0: 0, True),
        (lambda a, *, c=0: 0, False),
        (lambda a, b, *, c=0: 0, False),
        (lambda a, *, b=0, c=0: 0, False),
        (lambda a, d=0, b=0, *, c=0: 0, False),
        (lambda a, b=0, *, c=0, d: 0, False),
        (lambda x, b=0, *, c=0: 0, False),
    ],
)
def test_only_a_change_that_would_break_a_caller_counts(function, holds):
    pinned = ["f(a, b=, *, c=)"]
    assert broken(pinned, [f"f{signature(function)}", "g"]) == ([] if holds else pinned)
    assert broken(pinned, ["g"]) == pinned


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        present = surface(write_tiny_model(Path(folder) / "model.gguf"))
    pinned = PINNED.read_text().splitlines()
    if lost := broken(pinned, present):
        raise SystemExit("\n".join(["These were released, and must keep working:", *lost]))
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned, *present})))
