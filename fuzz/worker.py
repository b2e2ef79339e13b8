"""One harness under atheris. It goes on after a fault, and keeps the first input of each kind."""

from __future__ import annotations

import importlib
import logging
import os
import random
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType

import atheris

PACKAGES = ["bee_core", "bee_replies", "bee_server", "bee_spec_dflash"]


def load(name: str) -> ModuleType:
    """Only what is imported here is instrumented, so harnesses import what Bee loads late."""
    with atheris.instrument_imports(include=PACKAGES, enable_loader_override=False):
        return importlib.import_module(f"fuzz.{name}")


def main(name: str, folder: Path, scratch: str, flags: list[str]) -> None:
    os.environ["BEE_CACHE"] = scratch
    errors = logging.StreamHandler()  # The server logs the traceback behind a 500.
    errors.setLevel(logging.ERROR)
    logging.getLogger("bee").addHandler(errors)
    harness, seen = load(name), set[str]()
    os.chdir(scratch)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's, of an overflow or a NaN.
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(harness.seeds()):
        # A seed that is refused would leave the deeper code unvisited.
        assert harness.check(seed), f"seed {number} is refused"
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data: bytes) -> None:
        try:
            harness.check(data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as fault:  # A panic in a Rust library is no Exception.
            place = traceback.extract_tb(fault.__traceback__)[-1]
            kind = f"{type(fault).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if kind not in seen:
                seen.add(kind)
                (folder / "faults" / kind).write_bytes(data)
                traceback.print_exception(fault)
                print(f"FAULT {kind}: {fault!r:.200}", file=sys.stderr, flush=True)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        def raw(part: bytes) -> bytes:
            return bytes(atheris.Mutate(part, len(part) + 32))

        return bytes(harness.mutate(data, random.Random(seed), raw)[:most])

    custom = {"custom_mutator": mutate} if hasattr(harness, "mutate") else {}
    atheris.Setup([name, str(corpus), *flags], attempt, **custom)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
