"""`bee`, but it ends with the router, even one that was killed: its stdin is the router's pipe."""

import os
import runpy
import threading


def _end_with_the_router() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_router, daemon=True).start()
    runpy.run_module("bee_core", run_name="__main__")
