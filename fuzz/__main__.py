"""Run harnesses one after another, and count their executions and faults."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import HARNESSES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(HARNESSES)}")
    parser.add_argument("--seconds", type=int, default=120, help="for each harness")
    parser.add_argument("--runs", type=int, default=-1, help="stop sooner, after so many inputs")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one at random")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="corpora and faults")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(HARNESSES):
        parser.error(f"there is no harness {min(unknown)}")
    clean = [fuzz(name, arguments) for name in arguments.names or HARNESSES]
    return 0 if all(clean) else 1


def fuzz(name: str, arguments: argparse.Namespace) -> bool:
    folder = arguments.out.absolute() / name
    flags = {
        "max_total_time": arguments.seconds,
        "runs": arguments.runs,
        "seed": arguments.seed,
        "max_len": 16384,
        "timeout": 20,
        "artifact_prefix": f"{folder}/faults/",
        "print_final_stats": 1,
    }
    (folder / "faults").mkdir(parents=True, exist_ok=True)
    # libFuzzer ends its process abruptly, so what must be cleared away is made here.
    with tempfile.TemporaryDirectory() as scratch, (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "fuzz.worker", name, folder, scratch]
        command += [f"-{flag}={value}" for flag, value in flags.items()]
        status = subprocess.run(command, stdout=log, stderr=log, check=False).returncode
    text = (folder / "log").read_text(errors="replace")
    runs = re.findall(r"number_of_executed_units: (\d+)", text) or ["0"]
    edges = re.findall(r" cov: (\d+)", text) or ["0"]
    faults = re.findall(r"^FAULT (.*)", text, re.MULTILINE)
    if status:
        faults.append(f"it crashed or hung; see {folder / 'log'}")
    print(f"{name}: {runs[-1]} executions, {edges[-1]} edges, {len(faults)} faults", flush=True)
    for fault in faults:
        print(f"  {fault}")
    return not faults


sys.exit(main())
