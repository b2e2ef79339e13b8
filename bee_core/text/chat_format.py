"""How a model reads a conversation: its chat template, and the control tokens that this makes."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..contracts.errors import ConfigError
from ..contracts.weights import ModelFile
from ..files import read_text
from .markers import ControlText
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .chat_template import ChatTemplate


class ChatFormat:
    """Its parts wait until a chat needs them, but a user's own template is checked at once."""

    def __init__(self, settings: Mapping[str, Any], file: ModelFile, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer
        self._source: str | None = settings["chat_template"]
        if settings["chat_template_file"]:
            self._source = _read_template(settings["chat_template_file"])
        if self._source is not None:
            _ = self.template

    @functools.cached_property
    def template(self) -> ChatTemplate:
        from .chat_template import ChatTemplate  # Late: Jinja is slow to import.

        return ChatTemplate.from_file(self._file, self._tokenizer, self._source)

    @functools.cached_property
    def tool_template(self) -> ChatTemplate:
        """Some files have a second template, for requests with tools."""
        source = self._file.metadata.get("tokenizer.chat_template.tool_use")
        if self._source is not None or not isinstance(source, str):
            return self.template
        return self.template.from_file(self._file, self._tokenizer, source)

    def template_for(self, tools: object) -> ChatTemplate:
        return self.tool_template if tools else self.template

    @functools.cached_property
    def control_text(self) -> ControlText:
        return ControlText(self._tokenizer.control_tokens)

    def encode(self, rendered: str, *, add_special: bool = True) -> list[int]:
        """Tokenize what the template made of escaped input."""
        unescape = self.control_text.unescape
        return self._tokenizer.encode(rendered, add_special=add_special, unescape=unescape)


def _read_template(path: str) -> str:
    """Checkpoints also keep it inside JSON, which as a whole would pass for Jinja."""
    source = read_text(path)
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(source):
            case {"chat_template": [{"name": "default", "template": inner}, *_]}:
                source = inner
            case {"chat_template": inner}:
                source = inner
    if not isinstance(source, str) or not re.search(r"\{[{%]|\Achatml\Z", source):
        raise ConfigError(
            f"{path} holds no chat template. Pass a Jinja file or a tokenizer_config.json, or "
            "leave out --chat-template-file to use the model's own."
        )
    return source
