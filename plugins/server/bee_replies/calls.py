"""Finding tool calls in a reply, and turning their arguments into JSON as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bee_core.contracts.replies import Json, ReplyFormat, ReplyState, Tags, Tool
from bee_core.contracts.scanner import GAP, Reading

from . import schemas
from .json_text import dump, escaped, parse_word

_STRUCTURE = r'["{}\[\]]|(?=</tool_call>)'
_IN_STRING = r'["\\\x00-\x1f]'
_ESCAPE = r'["\\/bfnrt]|u[0-9a-fA-F]{4}'

Write = Callable[[str], object]


class Calls:
    """The `CallFinder` of one reply, and the `CallReader` that its formats read with."""

    def __init__(
        self,
        formats: Sequence[ReplyFormat],
        tools: Sequence[Tool],
        reply: ReplyState,
        only_leading: bool = False,
    ) -> None:
        """The first format is the model's own. `only_leading`: no call may follow text."""
        self.opening = "|".join(each.opening for each in formats)
        self.scanner = reply.scanner
        self.count = 0
        self.reading = False
        # The tool whose arguments have just begun in the model's own format, and their text so far.
        self.begun: tuple[str, str] | None = None
        self._formats = formats
        self._schemas = {tool.name: tool.schema for tool in tools}
        self._reply = reply
        self._only_leading = only_leading
        self._schema: Json = {}
        self._gap = ""
        self._in_own_format = True

    def read(self, gap: str) -> Reading[bool]:
        self._gap, place = gap, self.scanner.tell()
        for each in self._formats:
            self._in_own_format = each is self._formats[0]
            yield from each.read(self)
            if self.reading:
                self.reading, self.begun = False, None
                return True
            self.scanner.rewind(place)
        return False

    def begin(self, name: str, *, tagged: bool = True, leading: bool = False) -> bool:
        if not self._is_call(name, tagged, leading or self._only_leading):
            return False
        self._reply.begin_call(name)
        self._schema = self._schemas.get(name, {})
        self.count, self.reading = self.count + 1, True
        if name in self._schemas and self._in_own_format:
            self.begun = name, self.scanner.rest
        return True

    def write(self, text: str) -> None:
        self._reply.write_call(text)

    def _is_call(self, name: str, tagged: bool, leading: bool) -> bool:
        before, thinking = self._reply.text() + self._gap, self._reply.inside
        line = before.rpartition("\n")[2]
        if leading and not thinking and before.strip():
            return False
        if (thinking and leading and not tagged) or line.count("`") % 2:
            return False
        if name in self._schemas:
            return True
        # A model that calls a tool which is not there learns so from the client. One that shows
        # the form, in a sentence, a code block or a thought, has called nothing.
        return bool(name) and tagged and not (thinking or line.strip() or before.count("```") % 2)

    def copy_json(self, write: Write) -> Reading[None]:
        """Brackets that are left open at the closing tag are closed."""
        closers: list[str] = []
        while mark := (yield from self.scanner.copy_until(_STRUCTURE, write)):
            if mark[0] == '"':
                yield from self._copy_string(write)
            elif mark[0] in ("{", "["):
                closers.append("}" if mark[0] == "{" else "]")
                write(mark[0])
            elif closers:
                write(closers.pop())
            if not closers:
                return

    def _copy_string(self, write: Write) -> Reading[None]:
        """Escapes the raw newlines and stray backslashes that models leave in strings."""
        write('"')
        while mark := (yield from self.scanner.copy_until(_IN_STRING, write)):
            if mark[0] == '"':
                write('"')
                return
            escape = (yield from self.scanner.match(_ESCAPE)) if mark[0] == "\\" else None
            write(f"\\{escape[0]}" if escape else escaped(mark[0]))

    def copy_tagged(self, tags: Tags) -> Reading[None]:
        next_tag = rf"{tags.key}([^<>\n]{{1,128}}){tags.value}|{tags.end}|(?={tags.call_end})"
        # A file's text may hold these tags too, so one ends a value only where the call's would.
        value_end = f"{tags.value_end}(?={GAP}(?:{tags.key}|{tags.end}|{tags.call_end}))"
        if tags.end != tags.call_end:
            value_end += f"|(?={tags.end}{GAP}{tags.call_end})"
        value_end = rf"\n?(?:{value_end})" if tags.padded else value_end
        self.write("{")
        separator = ""
        while tag := (yield from self.scanner.copy_until(next_tag)):
            if tag[1] is None:
                self.write("}")
                return
            self.write(f"{separator}{dump(tag[1])}: ")
            separator = ", "
            if tags.padded:
                yield from self.scanner.match("\n")
            yield from self._copy_value(schemas.parameter(self._schema, tag[1]), value_end)

    def _copy_value(self, options: list[Json], end: str) -> Reading[None]:
        """There are no quotes, so the schema says whether 12 is a number. Text is streamed."""
        scanner, kinds = self.scanner, set(schemas.kinds(*options))
        if "null" in kinds and (yield from scanner.match(f"(?:null|None)(?:{end})")):
            self.write("null")
        elif kinds - {"null"} == {"string"}:
            self.write('"')
            if (yield from scanner.copy_until(end, lambda text: self.write(escaped(text)))):
                self.write('"')
        else:
            parts: list[str] = []
            if (yield from scanner.copy_until(end, parts.append)):
                self.write(dump(_typed("".join(parts), options)))


def _typed(text: str, options: list[Json]) -> object:
    value, kinds = parse_word(text), schemas.kinds(*options)
    kind = schemas.kind_of(value)
    fits = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    return text if "string" in kinds and (not fits or text in schemas.words(*options)) else value
