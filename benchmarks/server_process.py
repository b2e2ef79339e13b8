"""Starts `bee serve` on a free loopback port, for the server's benchmarks."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Served(NamedTuple):
    port: int
    pid: int
    log: Path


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
