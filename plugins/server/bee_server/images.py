"""The bytes of an image that a request names. Without a flag, only its own data will do."""

from __future__ import annotations

import base64
import http.client
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from bee_core import ConfigError, RequestError
from bee_core.files import resolved

from .fields import Json
from .options import listed

FETCH_SECONDS = 10


class Images:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        path = settings["media_path"]
        self._folder = resolved(path) if path else None
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"{path} is not a folder. Change --media-path.")
        self._hosts = {host.lower() for host in listed(settings["media_hosts"])}
        self._most_bytes: int = settings["max_body_mib"] << 20

    def part(self, url: str) -> Json:
        """A part of a message. Always bytes, since the engine takes a string for a local path."""
        scheme, _, rest = url.partition(":")
        if scheme == "data":
            return self.inline(rest.partition(",")[2])
        try:
            data = self._read(rest) if scheme == "file" else self._fetch(url)
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as fault:
            reason = getattr(fault, "strerror", None) or fault
            raise RequestError(f"Cannot read the image {url!r:.80}: {reason}.") from None
        if len(data) > self._most_bytes:
            raise RequestError("The image is larger than --max-body-mib. Send a smaller one.")
        return {"type": "image", "image": data}

    def inline(self, encoded: str) -> Json:
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise RequestError("An image's data is not valid base64. Encode it again.") from None
        return {"type": "image", "image": data}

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
        with urllib.request.build_opener(_NoRedirects).open(url, timeout=FETCH_SECONDS) as reply:
            return bytes(reply.read(self._most_bytes + 1))


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead to a host that the operator did not allow."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None
