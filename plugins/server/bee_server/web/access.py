"""Who may use the server: holders of a key, and no web page that was not invited."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bee_core import ConfigError
from bee_core.files import read_text

from ..options import listed
from .body import error_response
from .errors import HttpError

# Nobody can register a name under these, so none can be pointed at this machine from outside.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")


class Access:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        keys = listed(settings["api_key"])
        if settings["api_key_file"] is not None:
            keys += _keys_in(read_text(settings["api_key_file"]))
        if not keys and (settings["api_key"] or settings["api_key_file"] is not None):
            raise ConfigError("The API key is empty. Give one, or leave out the flag.")
        self._keys = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self.origins = [each.rstrip("/").lower() for each in listed(settings["cors_origins"])]
        self._names = {settings["host"].lower(), *map(_host_name, self.origins)}
        self._page = settings["api_prefix"].strip("/")

    @property
    def needs_key(self) -> bool:
        return bool(self._keys)

    def check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests are all of one length, and every pair is compared: timing tells nothing.
        digests = [_digest(each.strip().encode("latin-1")) for each in offered]
        matches = [hmac.compare_digest(digest, key) for digest in digests for key in self._keys]
        if self._keys and not any(matches):
            raise HttpError(401, "Invalid API Key")

    def check_site(self, headers: Headers, path: str) -> None:
        """Refuse outright: CORS alone hides the answer from a page, but still runs its request."""
        if "*" in self.origins:
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if origin and origin not in self.origins and origin.partition("://")[2] != host:
            raise HttpError(403, f"Pages from {origin:.80} may not call. See --cors-origins.")
        # An image or a frame sends no Origin, and a GET is enough to make the router load a model.
        if not origin and headers.get("sec-fetch-site") == "cross-site":
            opens_page = headers.get("sec-fetch-mode") == "navigate"
            if not (opens_page and path.strip("/") == self._page):
                raise HttpError(403, "Other sites may link only to the chat page.")
        # A site that points its own name at this machine passes for the same origin.
        name = _host_name(host)
        if not self._keys and name not in self._names and not _is_private(name):
            raise HttpError(
                403, f"To serve as {name:.80}, set --api-key, or add that site to --cors-origins."
            )

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                self.check_site(Headers(scope=scope), scope["path"])
            except HttpError as error:
                await error_response(error, scope["path"])(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded


def _keys_in(text: str) -> list[str]:
    """One to a line. A comment must not become a key, which anyone could guess."""
    lines = (re.split(r"(?:^|\s)#", line)[0].strip() for line in text.split("\n"))
    return [line for line in lines if line]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(address: str) -> str:
    """Of an origin or a Host header."""
    host = address.rpartition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_private(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_DOMAINS)
    return True
