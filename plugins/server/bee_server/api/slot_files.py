"""`POST /slots/ID?action=`: llama-server's save, restore and erase."""

from __future__ import annotations

import re
import time

from bee_core import RequestError
from bee_core.files import expanded

from ..fields import Fields, Json
from ..service import Service
from ..web.errors import HttpError

# No path, nothing hidden, and nothing that another file system or a terminal would mind.
_BARE_NAME = re.compile(r'(?![. ])[^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]+(?<![. ])')
_LONGEST_NAME = 240  # Bytes. A save writes to a longer name first.


def act(service: Service, body: Fields, address: Fields) -> Json:
    engine = service.engine
    if not (folder := engine.settings["slot_save_path"]):
        raise HttpError(
            501, "This server does not support slots action. Start it with --slot-save-path."
        )
    if address.raw("slot") not in map(str, range(engine.parallel)):
        raise RequestError(f"Invalid slot ID. Use 0 to {engine.parallel - 1}.")
    slot, action = int(address.raw("slot")), address.word("action", ("save", "restore", "erase"))
    if action == "erase":
        return {"id_slot": slot, "n_erased": engine.erase_slot(slot)}
    name = body.need("filename", str)
    if not _BARE_NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise RequestError("Invalid filename. Give a file's name alone, with no folder.")
    path, began = expanded(folder) / name, time.perf_counter()
    if action == "save":
        counts = {"n_saved": engine.save_slot(slot, path), "n_written": path.stat().st_size}
    else:
        counts = {"n_restored": engine.restore_slot(slot, path), "n_read": path.stat().st_size}
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - began)}
    return {"id_slot": slot, "filename": name, **counts, "timings": timings}
