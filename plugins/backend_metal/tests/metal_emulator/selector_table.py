"""What PyObjC's Metal wheel records of the selectors and constants that the binding uses.

selector_table.json keeps that excerpt, so that the tests need no network. After adding a
selector, rewrite it with `python -m metal_emulator.selector_table`, from the tests folder.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from bee_backend_metal.objc import PROTOTYPES

WHEEL = "pyobjc-framework-Metal==13.1"
EXCERPT = Path(__file__).with_suffix(".json")
CONSTANTS = {
    "STORAGE_SHARED": "MTLResourceStorageModeShared",
    "FAMILY_APPLE_7": "MTLGPUFamilyApple7",
    "FAMILY_METAL_3": "MTLGPUFamilyMetal3",
    "LANGUAGE_3_0": "MTLLanguageVersion3_0",
    "STATUS_COMPLETED": "MTLCommandBufferStatusCompleted",
}


def excerpt():
    return json.loads(EXCERPT.read_text())


def from_wheel():
    source = _download()
    selectors = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "r":
            owner, name = (each.value.decode() for each in node.args[:2])
            # Protocols are filed under NSObject. Of the classes, the binding sends to one.
            if name in PROTOTYPES and owner in ("NSObject", "MTLCompileOptions"):
                selectors[name] = _entry(ast.literal_eval(node.args[2]))
    values = {name: int(re.search(rf"\${name}@(\d+)", source)[1]) for name in CONSTANTS.values()}
    return {"wheel": WHEEL, "constants": values, "selectors": dict(sorted(selectors.items()))}


def _entry(facts):
    result = facts.get("retval", {"type": b"v"})
    arguments = [argument for _, argument in sorted(facts.get("arguments", {}).items())]
    encoding = b" ".join(each["type"] for each in [result, *arguments]).decode()
    return {"encoding": encoding, "owned": result.get("already_retained", False)}


def _download():
    """The wheel is for macOS, but its metadata is plain text. It is read, never run."""
    target = ("--platform", "macosx_11_0_universal2", "--python-version", "3.12")
    with tempfile.TemporaryDirectory() as folder:
        pip = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder)
        subprocess.run([*pip, "--only-binary", ":all:", *target, WHEEL], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read("Metal/_metadata.py").decode()


if __name__ == "__main__":
    EXCERPT.write_text(json.dumps(from_wheel(), indent=1) + "\n")
