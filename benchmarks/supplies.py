"""The peer and the models that the CPU's tables need. Each is made when first asked for."""

import sys
from collections.abc import Callable
from pathlib import Path

from commands import BEE, HERE, PEER_BENCH, output_of

PEER_PACKAGE = "llama-cpp-python"
SMOL_135M, SMOL_1_7B = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))

CONVERTED = {
    "smol135-q8_0": (SMOL_135M, "q8_0"),
    "smol1.7b-f16": (SMOL_1_7B, "f16"),
}
QUANTISED_BY_PEER = {
    "smol1.7b-q8_0": ("smol1.7b-f16", "Q8_0"),
    "smol1.7b-q4_k_m": ("smol1.7b-f16", "Q4_K_M"),
}
RANDOM = {
    "qwen3-8b": ("qwen3-8b",),
    "qwen3.6-27b-16-layers": ("qwen3.6-27b", "--layers", "16"),
    "qwen3.6-35b-a3b": ("qwen3.6-35b-a3b",),
}


def say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


def install_peer(venv: Path) -> Path:
    """The Python of a venv with the pinned peer. With that in place, pip has nothing to do."""
    python = venv / "bin" / "python"
    if not python.exists():
        say(f"Installing {PEER_PACKAGE} in {venv}. It compiles for this CPU, for some minutes.")
        output_of(sys.executable, "-m", "venv", venv)
    pins = ("--constraint", HERE.parent / "constraints.txt")
    text_only = ("env", "CMAKE_ARGS=-DLLAVA_BUILD=OFF")
    output_of(*text_only, python, "-m", "pip", "install", *pins, PEER_PACKAGE)
    return python


def peer_version(python: Path) -> str:
    script = "import llama_cpp; print(llama_cpp.__version__)"
    return f"{PEER_PACKAGE} {output_of(python, '-c', script).strip()}"


class Models:
    def __init__(self, folder: Path, peer_python: Path) -> None:
        self._folder = folder
        self._peer_python = peer_python

    def __getitem__(self, name: str) -> Path:
        path = self._folder / f"{name}.gguf"
        if not path.exists():
            command = self._recipe(name)
            say(f"Making {path}")
            self._folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".unfinished.gguf")
            output_of(*command(unfinished))
            unfinished.rename(path)
        return path

    def _recipe(self, name: str) -> Callable[[Path], list[object]]:
        """The command that writes a model to a path."""
        if name in CONVERTED:
            repository, kind = CONVERTED[name]
            return lambda path: [*BEE, "convert", repository, "--type", kind, "-o", path]
        if name in QUANTISED_BY_PEER:
            source, mix = QUANTISED_BY_PEER[name]
            peer = [self._peer_python, PEER_BENCH, "-m", self[source]]
            return lambda path: [*peer, "--quantize", mix, path]
        return lambda path: [sys.executable, HERE / "synth_gguf.py", *RANDOM[name], path]
