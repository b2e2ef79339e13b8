"""Running other programs, for the benchmarks."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BEE = (sys.executable, "-m", "bee_core")
PEER_BENCH = HERE / "peer_bench.py"


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout
