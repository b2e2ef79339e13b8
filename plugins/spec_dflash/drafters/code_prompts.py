"""Write functions without their bodies, as prompts for a drafter's training.

    python code_prompts.py > stubs.jsonl

They come from Python's standard library, and from SymPy and NetworkX, which PyTorch installs.
"""

import ast
import importlib.util
import json
import random
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

COUNT = 5000
SHORTEST, LONGEST = 50, 600  # Characters of docstring.
PACKAGES = ("sympy", "networkx", "mpmath")


def sources() -> Iterator[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    yield from (path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise SystemExit(f"{name} is missing. Run: pip install {name}")
        yield from Path(spec.origin).parent.rglob("*.py")


def stubs(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
            text = shortened(ast.get_docstring(node) or "")
            arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
            if arguments and len(text) >= SHORTEST:
                body = textwrap.indent(f'"""{text}\n"""', "    ")
                yield f"def {node.name.lstrip('_')}({arguments}):\n{body}\n"


def shortened(docstring: str) -> str:
    """The first paragraph, and as many of the examples as fit."""
    text, *paragraphs = docstring.split("\n\n")
    for paragraph in paragraphs:
        if paragraph.lstrip().startswith(">>>") and len(text) + len(paragraph) < LONGEST:
            text += "\n" + paragraph
    return text if len(text) < LONGEST else ""


def main() -> None:
    paths = [path for path in sources() if not {"test", "tests"} & set(path.parts)]
    found = sorted({stub for path in paths for stub in stubs(path)})
    for stub in random.Random(0).sample(found, min(COUNT, len(found))):
        print(json.dumps({"prompt": stub}))


if __name__ == "__main__":
    main()
