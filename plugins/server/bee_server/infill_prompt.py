"""The prompt that asks a code model for the middle of a file."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from bee_core import Engine

from .web.errors import HttpError

# For files that do not say which tokens play these roles.
_MARKERS = {
    "pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<|code_prefix|>"),
    "suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<|code_suffix|>"),
    "mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<|code_middle|>"),
    "rep": ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>"),
    "sep": ("<|file_sep|>",),
}
_OLDER_KEYS = {"pre": "prefix", "suf": "suffix", "mid": "middle"}


class InfillPrompt:
    """llama.cpp's layout. Source code is plain text, whatever control tokens it spells."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.plain = functools.partial(engine.tokenize, add_special=False, parse_special=False)
        self._pre, self._suf, self._mid, self._rep, self._sep = map(self._marker, _MARKERS)
        if not (self._pre and self._suf and self._mid):
            raise HttpError(
                501, "This model has no tokens to fill in the middle. Use one such as Qwen-Coder."
            )

    def middle(self, prefix: list[int], suffix: list[int]) -> list[int]:
        halves = [self._pre + prefix, self._suf + suffix]
        first, second = halves[::-1] if self._engine.settings["spm_infill"] else halves
        bos = [token for token in self._engine.tokenize("") if token == self._engine.vocabulary.bos]
        return [*bos[:1], *first, *second, *self._mid]

    def with_context(
        self,
        prefix: str,
        typed: list[int],
        suffix: str,
        extras: Sequence[tuple[str, str]],
        reply_tokens: int,
    ) -> list[int]:
        """An editor sends all that it has. What is nearest the cursor is kept, by --batch-size."""
        batch = min(self._engine.settings["batch_size"], self._engine.context_size)
        before = _last(self.plain(prefix), 3 * batch // 4)
        after = self.plain(suffix)[: max(0, batch // 4 - 2 - len(typed))]
        context = [*self._rep, *self.plain("myproject\n")] if self._rep else []
        for name, text in extras:
            title = f"{name}\n" if self._sep else "\n\n--- snippet ---\n\n"
            context += [*self._sep, *self.plain(title), *self.plain(text)]
        if self._sep:
            context += [*self._sep, *self.plain("filename\n")]
        room = self._engine.context_size - batch - 2 * max(reply_tokens, 0)
        return _last(context, room) + self.middle(before + typed, after)

    def _marker(self, role: str) -> list[int]:
        """Its token, or nothing."""
        for key in (f"fim_{role}", _OLDER_KEYS.get(role)):
            token = self._engine.metadata.get(f"tokenizer.ggml.{key}_token_id")
            if isinstance(token, int) and 0 <= token < len(self._engine.vocabulary):
                return [token]
        spelt = (self._engine.tokenize(text, add_special=False) for text in _MARKERS[role])
        return next((tokens for tokens in spelt if len(tokens) == 1), [])


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []
