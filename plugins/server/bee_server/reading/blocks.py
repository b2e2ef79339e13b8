"""The parts of a reply, and how they grow."""

from __future__ import annotations

from typing import Literal

import attrs

from ..fields import new_id

Kind = Literal["reasoning", "text", "call"]


@attrs.define(eq=False)
class Block:
    kind: Kind
    index: int  # Among the reply's blocks.
    name: str = ""  # Of the tool that is called.
    id: str = attrs.field(factory=lambda: new_id(""))
    parts: list[str] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.parts)


@attrs.define
class Delta:
    block: Block
    text: str
    opens: bool  # This is the block's first, so the block before it is finished.


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self._deltas: list[Delta] = []

    def open(self, kind: Kind, name: str = "") -> None:
        self.all.append(Block(kind, len(self.all), name))
        self._deltas.append(Delta(self.all[-1], "", opens=True))

    def write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if not self.all or self.all[-1].kind != kind:
            self.open(kind)
        elif not self._deltas:
            self._deltas.append(Delta(self.all[-1], "", opens=False))
        self.all[-1].parts.append(text)
        self._deltas[-1].text += text

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas
