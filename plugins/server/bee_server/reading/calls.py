"""Tool calls in the forms that models write, turned into a name and JSON arguments."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import regex

from ..fields import Json
from ..schemas import parameter, takes_text
from ..task import Tool
from .blocks import Blocks
from .scanner import GAP, Reading, Scanner, Write


class CallForm(enum.Enum):
    JSON = "json"  # Qwen3: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    XML = "xml"  # Qwen3.5: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    BARE = "bare"  # Llama 3: {"name": "f", "parameters": {"a": 1}}, with nothing around it.


def _pattern(spaced: str) -> regex.Pattern[str]:
    """A space stands for any short run of white space."""
    return regex.compile(spaced.replace(" ", GAP))


_NAME = r'([^\s<>"\\]{1,128})'
_JSON_HEAD = _pattern(
    rf' \{{ (?:"type" : "function" , )?"name" : "{_NAME}" , "(?:arguments|parameters)" : \{{'
)
_OBJECT_START = _pattern(r" \{")
_OBJECT_END = _pattern(r" \}")
_CALL_END = _pattern(" </tool_call>")
_STRUCTURE = regex.compile(r'["{}\[\]]|</tool_call>')
_IN_STRING = regex.compile(r'["\\\x00-\x1f]')
_ESCAPE = regex.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')

_FUNCTION = _pattern(f" <function={_NAME}>")
_NEXT_TAG = regex.compile(r"<parameter=([^<>\n]{1,128})>|</function>|</tool_call>")
_NEWLINE = regex.compile(r"\n")
# A file's text may hold these tags too, so one ends a value only where the call's own would.
_VALUE_END = _pattern(
    r"\n?(?:</parameter> (?P<next><parameter=|</function>|</tool_call>)"
    r"|(?P<next></function>) </tool_call>)"
)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class CallReader:
    def __init__(self, scanner: Scanner, blocks: Blocks, tools: Sequence[Tool]) -> None:
        self._scanner = scanner
        self._blocks = blocks
        self._schemas = {tool.name: tool.schema for tool in tools}

    def tagged(self) -> Reading[bool]:
        """What follows <tool_call>, in either of Qwen's forms. If no call does, read nothing."""
        if function := (yield from self._scanner.match(_FUNCTION)):
            yield from self._xml_call(function[1])
        elif not (yield from self.json_call(known_only=False)):
            return False
        yield from self._scanner.match(_CALL_END)
        return True

    def json_call(self, known_only: bool) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.position
        if head := (yield from scanner.match(_JSON_HEAD)):
            if not known_only or head[1] in self._schemas:
                self._blocks.open("call", head[1])
                yield from self._copy_object(self._write)
                yield from scanner.match(_OBJECT_END)
                return True
        elif not known_only and (yield from scanner.match(_OBJECT_START)):
            # The name comes late or the arguments are no object, so nothing can be streamed.
            parts: list[str] = []
            yield from self._copy_object(parts.append)
            call = parse_json("".join(parts))
            if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
                self._blocks.open("call", name)
                self._write(_dump(arguments_object(call.get("arguments", call.get("parameters")))))
                return True
        scanner.position = start
        return False

    def _write(self, text: str) -> None:
        self._blocks.write("call", text)

    def _copy_object(self, write: Write) -> Reading[None]:
        """The rest of an object whose brace was read. Brackets left open at the tag are closed."""
        closers = ["}"]
        write("{")
        while closers and (mark := (yield from self._scanner.copy_until(_STRUCTURE, write))):
            if mark[0] == '"':
                yield from self._copy_string(write)
            elif mark[0] in "{[":
                closers.append("}" if mark[0] == "{" else "]")
                write(mark[0])
            else:
                write(closers.pop())
                if mark[0] not in "}]":
                    self._scanner.position = mark.start()

    def _copy_string(self, write: Write) -> Reading[None]:
        """Escapes the raw newlines and stray backslashes that models leave in strings."""
        write('"')
        while mark := (yield from self._scanner.copy_until(_IN_STRING, write)):
            if mark[0] == '"':
                write('"')
                return
            escape = (yield from self._scanner.match(_ESCAPE)) if mark[0] == "\\" else None
            write(f"\\{escape[0]}" if escape else _escaped(mark[0]))

    def _xml_call(self, name: str) -> Reading[None]:
        self._blocks.open("call", name)
        self._write("{")
        separator = ""
        while tag := (yield from self._scanner.skip_until(_NEXT_TAG)):
            if tag[1] is None:
                self._write("}")
                return
            self._write(f"{separator}{_dump(tag[1])}: ")
            separator = ", "
            yield from self._xml_value(parameter(self._schemas.get(name, {}), tag[1]))

    def _xml_value(self, schema: Json) -> Reading[None]:
        """XML has no quotes, so the schema says whether 12 is a number. Text is streamed."""
        scanner = self._scanner
        yield from scanner.match(_NEWLINE)
        if takes_text(schema):
            self._write('"')
            end = yield from scanner.copy_until(_VALUE_END, lambda s: self._write(_escaped(s)))
            self._write('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from scanner.copy_until(_VALUE_END, parts.append)
            text = "".join(parts)
            self._write(_dump(_PYTHON_WORDS.get(text.strip(), parse_json(text))))
        if end:
            scanner.position = end.start("next")


def arguments_object(arguments: object) -> Json:
    """A call's arguments as an object, whatever a model or a client made of them."""
    parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(parsed, dict):
        return parsed
    return {"arguments": parsed} if parsed else {}


def parse_json(text: str) -> Any:
    """The JSON value that `text` spells, or else `text` itself."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(word)

    try:
        value = json.loads(text, parse_constant=refuse)
        _dump(value)  # 1e999 parses, but cannot be sent on.
    except (ValueError, RecursionError):
        return text
    return value


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _escaped(text: str) -> str:
    return _dump(text)[1:-1]
