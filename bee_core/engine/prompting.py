"""From what a caller has (text, token ids or chat messages) to a prompt."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import numpy as np

from ..contracts.errors import RequestError
from ..contracts.media import MediaEncoder, Picture
from ..contracts.model import Vocabulary
from ..contracts.replies import Conversation
from ..files import expanded
from ..text.chat_format import ChatFormat
from .prompt import Prompt

if TYPE_CHECKING:
    from ..text.chat_template import ChatTemplate

Message = Mapping[str, Any]
PromptLike = str | Sequence[int] | Sequence[Message] | Prompt


class Prompter:
    """Safe to use from any thread."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        rows: int,
        chat: ChatFormat,
        media: MediaEncoder | None,
        fit: Callable[[Conversation], Conversation],
    ) -> None:
        self._vocabulary = vocabulary
        self._rows = rows  # Of the embedding table, which may be padded beyond the vocabulary.
        self._media = media
        self._chat = chat
        self._fit = fit
        # Stands for an image in rendered text. Random, so that no message can forge it.
        self._marker = f"<image-{secrets.token_hex(8)}>"

    def template(self) -> ChatTemplate:
        return self._chat.template

    def prompt(self, given: PromptLike, settings: Mapping[str, Any], **chat: Any) -> Prompt:
        if isinstance(given, Prompt):
            if given.tokens.max() >= self._rows or (given.pictures and self._media is None):
                raise RequestError("This prompt was prepared by another model. Prepare it again.")
            return given
        if isinstance(given, str):
            return self.from_ids(self._vocabulary.encode(given))
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            prompt = self._from_messages(cast("Sequence[Message]", given), settings, chat)
            return attrs.evolve(prompt, is_chat=True)
        return self.from_ids(given)

    def from_ids(self, ids: object) -> Prompt:
        try:
            tokens = np.asarray(ids)
        except ValueError:
            tokens = np.asarray(None)
        if tokens.shape == (0,):
            raise RequestError("The prompt is empty. Give it at least one token.")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise RequestError("A prompt must be text, a list of token ids or a list of messages.")
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < self._rows:
                raise RequestError(
                    f"Token id {token} is not among this model's 0 to {self._rows - 1}."
                )
        return Prompt.join([tokens.tolist()])

    def render(self, messages: Sequence[Message], settings: Mapping[str, Any], **chat: Any) -> str:
        text, _ = self._render(messages, settings, chat)
        return self._chat.control_text.unescape(text).replace(self._marker, "<image>")

    def _from_messages(
        self, messages: Sequence[Message], settings: Mapping[str, Any], chat: Mapping[str, Any]
    ) -> Prompt:
        text, images = self._render(messages, settings, chat)
        encode = self._chat.encode
        if not images:
            return self.from_ids(encode(text))
        if self._media is None:
            raise RequestError(
                "This model takes text only. For images, load its projector with --mmproj."
            )
        first, *rest = text.split(self._marker)
        if len(rest) != len(images):
            raise RequestError("The chat template left out an image. Put images in user messages.")
        parts: list[Sequence[int] | Picture] = [encode(first)]
        for image, after in zip(images, rest, strict=True):
            parts.append(self._media.prepare(_image_bytes(image)))
            parts.append(encode(after, add_special=False))
        return Prompt.join(parts)

    def _render(
        self, messages: Sequence[Message], settings: Mapping[str, Any], chat: Mapping[str, Any]
    ) -> tuple[str, list[object]]:
        images: list[object] = []
        flat = [self._flatten(message, images) for message in messages]
        variables = dict(settings["chat_template_kwargs"])
        if settings["reasoning"] != "auto":
            variables.setdefault("enable_thinking", settings["reasoning"] == "on")
        chat, begun = dict(chat), ""
        if chat.pop("continue_final_message", False):
            if not flat or flat[-1]["role"] != "assistant":
                raise RequestError("continue_final_message needs a last message by the assistant.")
            begun, chat["add_generation_prompt"] = flat.pop()["content"], True
        if begun:  # An answer that has begun is past its thinking.
            variables["enable_thinking"] = False
        choice = chat.pop("tool_choice", None)
        tools = None if choice == "none" else chat.get("tools")
        fitted = self._fit(Conversation(flat, tools, variables, tool_choice=choice))
        flat, variables = list(fitted.messages), {**fitted.variables, **chat, "tools": fitted.tools}
        if not settings["parse_special"]:
            flat, variables = self._escaped(flat, variables)
            begun = self._chat.control_text.escape(begun)
        template = self._chat.template_for(fitted.tools)
        return template.render(flat, **variables | {"image_marker": self._marker}) + begun, images

    def _escaped(
        self, messages: list[Message], variables: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """Variables such as `bos_token` are the template's own words, and stay as they are."""
        escape = self._chat.control_text.escape
        try:
            return escape(messages), {
                name: value if str(name).endswith("_token") else escape(value)
                for name, value in variables.items()
            }
        except RecursionError:
            raise RequestError("The conversation nests too deeply. Flatten it.") from None

    def _flatten(self, message: Message, images: list[object]) -> Message:
        """Templates for text models expect content as one string, not a list of parts."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(
                'Each message needs a role, as in {"role": "user", "content": "Hi"}.'
            )
        content = message.get("content")
        if content is None or isinstance(content, str):
            return {**message, "content": content or ""}
        texts, after_text = [], False
        for part in content if isinstance(content, list | tuple) else [content]:
            match part:
                case {"type": "text", "text": str(words)}:
                    texts.append(f"\n{words}" if after_text else words)
                    after_text = True
                case {"type": "image", "image": image}:
                    images.append(image)
                    texts.append(self._marker)
                    after_text = False
                case _:
                    raise RequestError(
                        'A message\'s content must be a string, or a list of {"type": "text", '
                        '"text": ...} and {"type": "image", "image": bytes or a path}.'
                    )
        return {**message, "content": "".join(texts)}


def _image_bytes(image: object) -> bytes:
    if callable(image):
        image = image()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise RequestError(
            "An image must be a file's bytes, its path, or a function that gives one."
        )
    try:
        return expanded(image).read_bytes()
    except (OSError, ValueError) as fault:
        reason = getattr(fault, "strerror", fault)
        raise RequestError(f"Cannot read the image {image}: {reason}. Check the path.") from None
