"""Training data: the target's answers to prompts that it writes itself, and to the user's.

A chat model that is given only the start of a user's turn goes on to write one. A few opening
words spread those turns over code, mathematics and prose.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

import attrs
import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Ints
from bee_core.contracts.model import Vocabulary
from bee_core.logs import get_logger
from bee_core.text.chat_template import ChatTemplate

from .sampler import Sampler

FILE_SHARE = 3  # One conversation in so many starts from the user's prompts.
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
        return zlib.crc32(self.tokens[: self.answer].tobytes()) % HELD_OUT == 0


@attrs.define
class Script:
    """A conversation under way. Its tokens may run ahead of what the target has read."""

    tokens: list[int]
    greedy: bool
    answer: int | None  # None while the target is writing the prompt.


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
        """A prompt from the file is answered greedily once, and from then on at random."""
        for number in itertools.count(first):
            if self._prompts and number % FILE_SHARE == 0:
                passes, index = divmod(number // FILE_SHARE, len(self._prompts))
                yield Script(list(self._prompts[index]), passes == 0, len(self._prompts[index]))
            else:
                opener = self._openers[rng.integers(len(self._openers))]
                yield Script(list(opener), rng.random() < GREEDY_SHARE, None)

    def write(
        self, sampler: Sampler, rows: int, scripts: Iterator[Script], more: Callable[[], bool]
    ) -> Iterator[Conversation]:
        """Conversations as they end, for as long as `more` says; then the unfinished ones."""
        running = list(itertools.islice(scripts, rows))
        positions = np.zeros(rows, np.int64)
        while more():
            places = list(zip(running, positions.tolist(), strict=True))
            tokens = np.array([script.tokens[position] for script, position in places])
            temperatures = np.array([_temperature(script) for script in running], np.float32)
            chosen = sampler.step(tokens, positions, temperatures).tolist()
            positions += 1
            for row, (script, position) in enumerate(places):
                if position + 1 == len(script.tokens) and self._extend(script, chosen[row]):
                    yield from _answered([script])
                    running[row], positions[row] = next(scripts), 0
        yield from _answered(running)

    def _extend(self, script: Script, token: int) -> bool:
        """Add the target's token. Returns whether the conversation is over."""
        ends = token in self._vocabulary.end_tokens
        if script.answer is not None:
            script.tokens.append(token)
            return ends or len(script.tokens) >= self.length
        if ends or len(script.tokens) + len(self._closing) >= self._longest_prompt:
            script.tokens += self._closing
            script.answer = len(script.tokens)
        else:
            script.tokens.append(token)
        return False


def _temperature(script: Script) -> float:
    if script.answer is None:
        return PROMPT_TEMPERATURE
    return 0.0 if script.greedy else ANSWER_TEMPERATURE


def _answered(scripts: Sequence[Script]) -> Iterator[Conversation]:
    for script in scripts:
        if script.answer is not None and len(script.tokens) >= script.answer + 2:
            yield Conversation(np.array(script.tokens, np.int32), script.answer, script.greedy)
