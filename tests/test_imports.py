"""Plugins import only public names of core, and nothing of one another. Core imports no plugin."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.parent for path in ROOT.glob("*/*/bee_*/__init__.py"))
PUBLIC = {
    line.partition("(")[0]
    for line in (ROOT / "tests/public_surface.txt").read_text().splitlines()
    if line.startswith("bee_core.")
}


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return getattr(node, "id", "")


def names_used(source):
    """Each name of Bee that is imported, or reached as an attribute of an imported module."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            bound |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            bound |= {a.asname or a.name: a.name for a in node.names}
    names = set(bound.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_module(bound.get(dotted(node.value), "")):
            names.add(f"{bound[dotted(node.value)]}.{node.attr}")
    return {name for name in names if name.startswith("bee_")}


def is_module(name):
    path = ROOT / name.replace(".", "/")
    return name.startswith("bee_core") and (path.is_dir() or path.with_suffix(".py").is_file())


def forbidden(source, package):
    def allowed(name):
        if not name.startswith("bee_core"):
            return name.partition(".")[0] == package
        if package == "bee_core" or name in PUBLIC:
            return True
        return is_module(name) and any(each.startswith(f"{name}.") for each in PUBLIC)

    return sorted(name for name in names_used(source) if not allowed(name))


@pytest.mark.parametrize("package", [ROOT / "bee_core", *PACKAGES], ids=lambda path: path.name)
def test_only_public_names_are_imported(package):
    found = {
        str(path.relative_to(package)): forbidden(path.read_text(), package.name)
        for path in package.rglob("*.py")
    }
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from bee_core.engine.step import run", "bee_core.engine.step.run"),
        ("from bee_core.contracts import ops\nops._parts", "bee_core.contracts.ops._parts"),
        ("def f():\n import bee_core.cli.main", "bee_core.cli.main"),
        ("from bee_vision import images", "bee_vision.images"),
    ],
)
def test_a_planted_import_is_found(source, name):
    assert forbidden(f"from bee_core import Engine\n{source}", "bee_mine") == [name]
