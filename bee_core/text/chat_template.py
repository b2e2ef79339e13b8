"""Turn a conversation into the prompt that a model was trained on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ..contracts.errors import ConfigError, ModelError, RequestError
from ..contracts.model import Vocabulary
from ..contracts.weights import ModelFile
from ..logs import get_logger
from . import template_sandbox
from .content_parts import ContentParts
from .template_limits import LimitError

log = get_logger("text")

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MAX_SOURCE_LENGTH = 1 << 18  # Most templates have under 20,000 characters.
_WAY_OUT = "Pass another with --chat-template-file."


class ChatTemplate:
    """A Jinja chat template, run as transformers runs it but within limits. Thread-safe."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        self.source = source
        self._tokens = {"bos_token": bos, "eos_token": eos}
        try:
            if len(source) > _MAX_SOURCE_LENGTH:
                raise LimitError("is too long")
            self._template = template_sandbox.compile_template(source)
        except Exception as error:
            raise ModelError(f"The chat template {_fault(error)}. {_WAY_OUT}") from None
        self._parts = ContentParts.probe(self._try_content) if "image" in source else None

    @classmethod
    def from_file(
        cls, file: ModelFile, tokenizer: Vocabulary, source: str | None = None
    ) -> ChatTemplate:
        """The model's own template, unless `source` gives Jinja text or the name "chatml"."""
        if source == "chatml":
            source = CHATML
        elif source is None:
            own = file.metadata.get("tokenizer.chat_template")
            source = own if isinstance(own, str) and _is_jinja(own) else CHATML
            if source is CHATML:
                log.warning("The model has no chat template, so ChatML is used.")
        elif not _is_jinja(source):
            raise ConfigError(
                f"The chat template {source!r:.40} is neither Jinja nor 'chatml'. "
                "Leave it out to use the model's own, or pass --chat-template-file."
            )
        elif source.rstrip().endswith(("%}", "#}", "}}")):
            source = source.rstrip()  # Or what an editor left at the end would end every prompt.
        bos, eos = (
            "" if token is None else tokenizer.decode([token], special=True)
            for token in (tokenizer.bos, tokenizer.eos)
        )
        return cls(source, bos, eos)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        image_marker: str | None = None,
        **variables: Any,
    ) -> str:
        """The prompt. `variables` are the template's own switches, such as `enable_thinking`.

        `image_marker` stands for an image, in the messages' text and in the prompt.
        """
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        if self._parts is None:
            return self._run(messages, variables)
        split = [self._parts.split(message, image_marker) for message in messages]
        return self._parts.joined(self._run(split, variables), image_marker)

    def _try_content(self, content: object) -> str:
        try:
            return self._run([{"role": "user", "content": content}], {"tools": None})
        except RequestError:
            return ""

    def _run(self, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]) -> str:
        variables = self._tokens | {"documents": None} | variables | {"messages": messages}
        try:
            return template_sandbox.render(self._template, variables)
        except template_sandbox.RaisedError as error:
            message = f"The chat template refused the conversation: {_one_line(error)}."
        except (LimitError, jinja2.exceptions.SecurityError) as error:
            message = f"The chat template {_fault(error)}. {_WAY_OUT}"
        except Exception as error:  # A template is a program, and can fail in any way.
            message = f"The chat template {_fault(error)}. Check the messages' roles and content."
        raise RequestError(message)


def _is_jinja(source: str) -> bool:
    return "{{" in source or "{%" in source


def _fault(error: Exception) -> str:
    match error:
        case LimitError():
            return str(error)
        case RecursionError():
            return "nests too deeply"
        case jinja2.TemplateSyntaxError():
            return f"has an error on line {error.lineno}: {_one_line(error.message)}"
    return f"failed: {_one_line(error) or type(error).__name__}"


def _one_line(message: object) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in str(message)[:300])
    return " ".join(printable.split()).rstrip(".")
