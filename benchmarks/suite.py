"""Measure the CPU's tables beside llama.cpp, and put them in the manual. `make bench` runs this.

    python benchmarks/suite.py [--tables peer,depth] [--peer-python PYTHON] [--models FOLDER]

Close other programs first. Each table is saved to results.json as soon as it is measured, and the
others keep their figures. Times are for two cores, once the peer and the models are in place.

    peer      Prefill, decode and verify on three models       4 minutes
    parallel  Four requests against one                        3
    startup   Time to the first token                          a few seconds
    depth     Each cache type at depth 4,096                   10
    large     As `peer`, on the 27B and 35B-A3B shapes         3; only if named. Needs 18 GB of disk
    quality   What each cache type costs the 1.7B model        20; only if named. Needs --text
"""

import argparse
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cache_quality
import cache_speed
import cpu_vs_peer
import manual
import psutil
import server_speed
import startup
from commands import output_of
from cpu_vs_peer import Plan
from supplies import Models, install_peer, peer_version, say

from bee_core.builtin.cpu._weights import available_isas
from bee_core.files import cache_folder

USUAL_TABLES = "peer,parallel,startup,depth"
MOST_STOLEN = 0.03  # Of the processors' time.

Rows = Mapping[str, Any]


class Setup(NamedTuple):
    models: Models
    peer: Path
    threads: int
    text: Path | None


def beside_peer(setup: Setup, cases: Mapping[str, tuple[str, Plan]]) -> Rows:
    paths = {label: setup.models[name] for label, (name, _) in cases.items()}
    return {
        label: cpu_vs_peer.measure(paths[label], setup.peer, setup.threads, plan)
        for label, (_, plan) in cases.items()
    }


def measure_peer(setup: Setup) -> Rows:
    cases = {
        "SmolLM2-135M Q8_0": ("smol135-q8_0", Plan(512, 128, repeats=2, rounds=5)),
        "SmolLM2-1.7B Q4_K_M": ("smol1.7b-q4_k_m", Plan(512, 32, repeats=1, rounds=3)),
        "Qwen3-8B Q4_K_M": ("qwen3-8b", Plan(128, 12, repeats=1, rounds=2)),
    }
    return beside_peer(setup, cases)


def measure_large(setup: Setup) -> Rows:
    plan = Plan(128, 12, verify=0, repeats=2, rounds=1)
    cases = {
        "Qwen3.6-27B Q5_K_S, 16 layers": ("qwen3.6-27b-16-layers", plan),
        "Qwen3.6-35B-A3B IQ3_XXS": ("qwen3.6-35b-a3b", plan),
    }
    return beside_peer(setup, cases)


def measure_parallel(setup: Setup) -> Rows:
    flags = ("--backend", "cpu", "-t", setup.threads)
    return {
        f"SmolLM2-1.7B {kind}": server_speed.measure_parallel(
            setup.models[f"smol1.7b-{kind.lower()}"], tokens, 3, *flags
        )
        for kind, tokens in (("Q4_K_M", 96), ("Q8_0", 96), ("F16", 64))
    }


def measure_startup(setup: Setup) -> Rows:
    return startup.measure(setup.models["smol135-q8_0"], setup.peer, setup.threads)


def measure_depth(setup: Setup) -> Rows:
    model, threads, plan = setup.models["smol1.7b-q4_k_m"], setup.threads, cache_speed.Plan()
    ours, theirs = ["f16", *cache_speed.TYPES.split(",")], cache_speed.PEER_TYPES.split(",")
    speeds = cache_speed.measure(model, ours, threads, plan)
    return speeds | cache_speed.measure_peer(model, theirs, threads, plan, setup.peer)


def measure_quality(setup: Setup) -> Rows:
    assert setup.text
    return cache_quality.measure(setup.models["smol1.7b-f16"], setup.text, setup.threads)


TABLES: dict[str, Callable[[Setup], Rows]] = {
    "peer": measure_peer,
    "parallel": measure_parallel,
    "startup": measure_startup,
    "depth": measure_depth,
    "large": measure_large,
    "quality": measure_quality,
}


def processor_name() -> str:
    if platform.system() == "Darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string").strip()
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else platform.machine()


def require_idle(threads: int) -> None:
    """The peer's threads wait for each other, so one busy core can slow it tenfold."""
    cores = psutil.cpu_count() or 1
    idle = cores * (1 - psutil.cpu_percent(interval=2) / 100)
    if idle < min(threads, cores) - 0.5:
        raise SystemExit(
            f"Only {idle:.1f} cores are idle, and {threads} threads would measure unfairly. "
            "Close other programs, or lower --threads."
        )


def stolen_seconds() -> float:
    """How long a virtual machine's host has kept an average core waiting. Only Linux tells."""
    return float(getattr(psutil.cpu_times(), "steal", 0)) / (psutil.cpu_count() or 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    home = cache_folder() / "bench"
    parser.add_argument("--tables", default=USUAL_TABLES, help="default: %(default)s")
    parser.add_argument("--peer-python", type=Path, help="has llama-cpp-python; or it is installed")
    parser.add_argument(
        "--models", type=Path, default=home, help="has them, or gets them; default: %(default)s"
    )
    parser.add_argument("--text", type=Path, help="WikiText-2's test set, for `quality`")
    parser.add_argument("--processor", default=processor_name(), help="default: %(default)s")
    parser.add_argument("-t", "--threads", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    args.tables = args.tables.split(",")
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no table is called {min(unknown)!r}. Choose from {', '.join(TABLES)}.")
    if "quality" in args.tables and not (args.text and args.text.is_file()):
        parser.error("the quality table needs --text, a file with WikiText-2's test set.")
    if args.peer_python and not args.peer_python.is_file():
        parser.error(f"{args.peer_python} is no file. Leave --peer-python out to install the peer.")
    args.peer_python = args.peer_python or install_peer(home / "peer")
    return args


def main() -> None:
    args = parse_arguments()
    setup = Setup(Models(args.models, args.peer_python), args.peer_python, args.threads, args.text)
    threads = f"{args.threads} threads" if args.threads > 1 else "1 thread"
    machine = f"{args.processor}, {available_isas()[0].upper()}, {threads}"
    peer = peer_version(setup.peer)
    require_idle(args.threads)
    for name in args.tables:
        say(f"Measuring the {name} table.")
        began, stolen_before = time.monotonic(), stolen_seconds()
        result = manual.Result(machine=machine, peer=peer, rows=TABLES[name](setup))
        seconds = time.monotonic() - began
        stolen = (stolen_seconds() - stolen_before) / seconds
        print(manual.section(name, result), end="\n\n", flush=True)
        if stolen > MOST_STOLEN:
            raise SystemExit(
                f"This machine's host took {stolen:.0%} of the time, which slows the peer most, so "
                f"the {name} table is not saved. Measure again when the host is quieter."
            )
        manual.publish(name, result)
        say(f"That took {seconds:.0f} s.")


if __name__ == "__main__":
    main()
