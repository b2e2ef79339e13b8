"""Training data: the target's answers to prompts that it writes itself, and to the user's.

A chat model that is given only the start of a user's turn goes on to write one. A few opening
words spread those turns over code, mathematics and prose. When the user's prompts have all
been answered, they are varied.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Ints
from bee_core.contracts.model import Vocabulary
from bee_core.logs import get_logger
from bee_core.text.chat_template import ChatTemplate

from .sampler import Sampler

FILE_SHARE = 2  # One conversation in so many starts from the user's prompts.
GREEDY_SHARE = 0.7
PROMPT_TEMPERATURE = 1.0
ANSWER_TEMPERATURE = 0.7
HELD_OUT = 32  # One prompt in so many is never trained on.
_PLACEHOLDER = "@@BEE@@"

log = get_logger("dflash")


class Conversation(NamedTuple):
    tokens: Ints
    answer: int  # Where the answer begins.
    greedy: bool

    @property
    def held_out(self) -> bool:
        """By the prompt, so that no other answer to it is trained on."""
        return _held_out(self.tokens[: self.answer])


class Script(NamedTuple):
    """How a conversation starts."""

    tokens: list[int]
    greedy: bool
    whole: bool  # Or else the target finishes the prompt.


class Author:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, prompts: Sequence[str], length: int
    ) -> None:
        self._vocabulary = vocabulary
        self.length = length
        text = template.render([{"role": "user", "content": _PLACEHOLDER}])
        self._before, _, self._after = text.partition(_PLACEHOLDER)
        self._closing = vocabulary.encode(self._after, add_special=False)
        frame = len(vocabulary.encode(self._before)) + len(self._closing)
        self._opening = frame - len(self._closing)
        self._longest_prompt = frame + (length - frame) // 3
        lines = (files(__package__) / "openers.txt").read_text().splitlines()
        openers = [self._encode(line.replace("\\n", "\n")) for line in ["", *lines]]
        self._openers = self._within(openers, self._longest_prompt - len(self._closing) - 1)
        if not self._openers:
            raise ConfigError(f"The chat template alone takes {frame} tokens. Raise --length.")
        whole = [self._encode(prompt + self._after) for prompt in prompts]
        self._prompts = self._within(whole, length * 3 // 4)
        if skipped := len(prompts) - len(self._prompts):
            log.warning(f"Left out {skipped} prompts that leave no room in --length {length}.")

    def _encode(self, turn: str) -> list[int]:
        return self._vocabulary.encode(self._before + turn)

    @staticmethod
    def _within(texts: list[list[int]], longest: int) -> list[list[int]]:
        return [tokens for tokens in texts if 0 < len(tokens) <= longest]

    def scripts(self, first: int, rng: np.random.Generator) -> Iterator[Script]:
        for number in itertools.count(first):
            greedy = rng.random() < GREEDY_SHARE
            if not self._prompts or number % FILE_SHARE:
                yield Script(self._openers[rng.integers(len(self._openers))], greedy, False)
                continue
            passes, index = divmod(number // FILE_SHARE, len(self._prompts))
            prompt = self._prompts[index]
            if passes == 0:
                yield Script(prompt, True, True)
            elif not _held_out(np.array(prompt, np.int32)):
                yield self._varied(prompt, rng) if greedy else Script(prompt, False, True)

    def _varied(self, prompt: list[int], rng: np.random.Generator) -> Script:
        """A new greedy answer needs a new prompt: one with another ending, or with a gap."""
        words = len(prompt) - len(self._closing) - self._opening
        cut = max(1, self._opening + int(words * rng.uniform(0.1, 0.9)))
        if rng.random() < 0.5 and cut < self._longest_prompt - len(self._closing):
            return Script(prompt[:cut], True, False)
        resume = min(cut + int(rng.integers(1, 6)), len(prompt) - len(self._closing))
        return Script(prompt[:cut] + prompt[resume:], True, True)

    def write(
        self, sampler: Sampler, scripts: Iterator[Script], more: Callable[[], bool]
    ) -> Iterator[Conversation]:
        """Conversations as they end, for as long as `more` says; then the unfinished ones."""
        running = _Unfinished(sampler.rows, self.length)
        for row in range(sampler.rows):
            running.start(row, next(scripts))
        end_tokens = list(self._vocabulary.end_tokens)
        while more():
            chosen, wrote = running.advance(sampler)
            ended = np.isin(chosen, end_tokens)
            asking = running.answers == 0
            full = np.where(asking, self._longest_prompt - len(self._closing), self.length)
            for row in np.flatnonzero(wrote & (ended | (running.lengths >= full))).tolist():
                if asking[row]:
                    running.close_prompt(row, self._closing)
                else:
                    yield from running.answered([row])
                    running.start(row, next(scripts))
        yield from running.answered(range(sampler.rows))


class _Unfinished:
    """A conversation in each row. Its tokens may run ahead of what the target has read."""

    def __init__(self, rows: int, length: int) -> None:
        self._tokens = np.zeros((rows, length), np.int64)
        self._read = np.zeros(rows, np.int64)
        self._greedy = np.zeros(rows, bool)
        self.lengths = np.zeros(rows, np.int64)
        self.answers = np.zeros(rows, np.int64)  # 0 while the target is writing the prompt.

    def start(self, row: int, script: Script) -> None:
        """The row's last conversation leaves the template's opening in the cache."""
        length = len(script.tokens)
        known = min(length - 1, self._read[row])
        same = self._tokens[row, :known] == script.tokens[:known]
        self._read[row] = np.logical_and.accumulate(same).sum()
        self._tokens[row, :length] = script.tokens
        self.lengths[row], self.answers[row] = length, length if script.whole else 0
        self._greedy[row] = script.greedy

    def advance(self, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
        """One step. Returns the target's choices, and which rows had use for theirs."""
        answering = np.where(self._greedy, 0.0, ANSWER_TEMPERATURE)
        temperatures = np.where(self.answers, answering, PROMPT_TEMPERATURE)
        tokens = self._tokens[np.arange(len(self._read)), self._read]
        chosen = sampler.step(tokens, self._read, temperatures)
        self._read += 1
        wrote = self._read == self.lengths
        self._tokens[wrote, self.lengths[wrote]] = chosen[wrote]
        self.lengths += wrote
        return chosen, wrote

    def close_prompt(self, row: int, closing: list[int]) -> None:
        """`closing` takes the place of the target's last token."""
        start = self.lengths[row] - 1
        self._tokens[row, start : start + len(closing)] = closing
        self.lengths[row] = self.answers[row] = start + max(1, len(closing))

    def answered(self, rows: Iterable[int]) -> Iterator[Conversation]:
        for row in rows:
            length, answer = self.lengths[row], int(self.answers[row])
            if answer and length >= answer + 2:
                tokens = self._tokens[row, :length].astype(np.int32)
                yield Conversation(tokens, answer, bool(self._greedy[row]))


def _held_out(prompt: Ints) -> bool:
    return zlib.crc32(prompt.tobytes()) % HELD_OUT == 0
