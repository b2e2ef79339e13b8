"""The bytes of an image that a request names. Without a flag, only its own data will do."""

from __future__ import annotations

import base64
import contextvars
import http.client
import time
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from bee_core import ConfigError, RequestError
from bee_core.files import resolved

from .fields import Json
from .options import listed
from .workers import stop_if_abandoned

FETCH_SECONDS = 10
_READ_BYTES = 1 << 16

_fetched_bytes = contextvars.ContextVar("fetched_bytes", default=0)  # For the request in hand.


class Images:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        path = settings["media_path"]
        self._folder = resolved(path) if path else None
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"{path} is not a folder. Change --media-path.")
        self._hosts = {host.lower() for host in listed(settings["media_hosts"])}
        self._most_bytes: int = settings["max_body_mib"] << 20

    def part(self, url: str) -> Json:
        """A part of a message. Never a string, which the engine takes for a local path."""
        stop_if_abandoned()
        scheme, _, rest = url.partition(":")
        if scheme == "data":
            return self.inline(rest.partition(",")[2])
        try:
            data = self._read(rest) if scheme == "file" else self._fetch(url)
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as fault:
            reason = getattr(fault, "strerror", None) or fault
            raise RequestError(f"Cannot read the image {url!r:.80}: {reason}.") from None
        _fetched_bytes.set(total := _fetched_bytes.get() + len(data))
        if total > self._most_bytes:
            raise RequestError("The images are larger than --max-body-mib. Send smaller ones.")
        return _part(data)

    def inline(self, encoded: str) -> Json:
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise RequestError("An image's data is not valid base64. Encode it again.") from None
        return _part(data)

    def _read(self, name: str) -> bytes:
        if self._folder is None:
            raise RequestError("Send the image as a data: URL, or serve with --media-path.")
        path = (self._folder / unquote(name).lstrip("/")).resolve()
        if not path.is_relative_to(self._folder) or not path.is_file():
            raise RequestError(f"There is no file {name.lstrip('/')!r:.80} in the media folder.")
        with path.open("rb") as file:
            return file.read(self._most_bytes + 1)

    def _fetch(self, url: str) -> bytes:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.hostname not in self._hosts:
            raise RequestError(
                "Send the image as a data: URL, or serve with its host in --media-hosts."
            )
        data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
        with urllib.request.build_opener(_NoRedirects).open(url, timeout=FETCH_SECONDS) as reply:
            while len(data) <= self._most_bytes and (chunk := reply.read1(_READ_BYTES)):
                data += chunk
                stop_if_abandoned()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {FETCH_SECONDS} s")
        return bytes(data)


def _part(data: bytes) -> Json:
    """The engine asks for each image just before it decodes it, which may take seconds."""

    def read() -> bytes:
        stop_if_abandoned()
        return data

    return {"type": "image", "image": read}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead to a host that the operator did not allow."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None
