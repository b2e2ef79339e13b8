"""The dialects. Each module reads its requests into a `Task`, and writes out a `Reply`."""

from collections.abc import AsyncIterator
from typing import Protocol

from ..fields import Fields
from ..reply import Reply
from ..service import Service
from ..task import Task
from ..web.events import Event


class Dialect(Protocol):
    def read(self, service: Service, body: Fields) -> Task: ...

    def whole(self, reply: Reply) -> object:
        """The answer to a request whose choices have all ended."""

    def stream(self, reply: Reply) -> AsyncIterator[Event]: ...
