"""Starts `bee serve` on a free loopback port, for the server's benchmarks."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class Served(NamedTuple):
    port: int
    pid: int
    log: Path

    def mib(self) -> float:
        """Resident memory."""
        return psutil.Process(self.pid).memory_info().rss / 2**20


@contextlib.contextmanager
def serving(*flags: object) -> Iterator[Served]:
    command = [sys.executable, "-m", "bee_core", "serve", *map(str, flags), "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (found := re.search(r"Listening on \S+:(\d+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield Served(int(found[1]), process.pid, log)
        finally:
            process.terminate()


@contextlib.contextmanager
def sampled(measure: Callable[[], float], pause: float) -> Iterator[list[float]]:
    """The values of `measure`, taken over and over while the block runs."""
    values, done = [measure()], threading.Event()

    def sample() -> None:
        while not done.wait(pause):
            values.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield values
    finally:
        done.set()
        thread.join()


def planned_mib(*flags: object) -> float:
    command = [sys.executable, "-m", "bee_core", "plan", "--serve", "--json", *map(str, flags)]
    return float(json.loads(subprocess.check_output(command))["total"]) / 2**20
