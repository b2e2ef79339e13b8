"""Scripted replies, a byte to a token, through the guard."""

import itertools
import random

import numpy as np
import pytest
from bee_guard_reasoning import OPTIONS, bee_guards

from bee_core import ConfigError, Engine, RequestError
from bee_core.contracts.steering import GuardContext
from bee_core.testing.tiny_models import tiny_file, write_tiny_model
from bee_core.text.reply_parser import ReplyParser
from bee_core.text.tokenizer import Tokenizer

VOCABULARY = Tokenizer(tiny_file())
THINKING, ANSWERING = "<|im_end|>assistant\n<think>\n", "<think><|im_end|>assistant\n"


def prose(size, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz    \n", k=size))


def watch(text, prompt=THINKING, max_tokens=10**6, **options):
    """Feed text until the guard steps in. Returns how far it got, what it did, and its report."""
    settings = {option.name: option.default for option in OPTIONS}
    settings |= {f"reasoning_loop_{name}": value for name, value in options.items()}
    tokens = tuple(VOCABULARY.encode(prompt))
    parser = ReplyParser(VOCABULARY, tokens)
    context = GuardContext(settings, VOCABULARY, tokens, max_tokens, thinking=parser)
    guard = bee_guards()[0].start(context)
    for count, token in enumerate(VOCABULARY.encode(text) if "<" in text else text.encode()):
        if intervention := guard.review(token):
            return count, intervention, guard.report()
        parser.push(token)
        guard.advance(token, False)
    return None, None, guard.report()


def numbered(*lines):
    return "".join(lines[n % len(lines)].format(n) + "\n" for n in range(1, 300))


SENTENCES = [prose(40, seed).replace("\n", " ") + ".\n" for seed in range(9)]
LOOPS = {
    "one token": ("a" * 3000, "periodic_tail", 1024),
    "short cycle": ("Wait, no. " * 300, "periodic_tail", 1024),
    "long cycle": (prose(500) * 8, "periodic_tail", 1504),
    "cycle after honest work": (prose(3000) + "Hm, let me check.\n" * 200, "ngram_dominance", 4100),
    "cycle beyond the longest period": (prose(1500) * 4, "ngram_dominance", 4100),
    "the same sentences in any order": (
        "".join(random.Random(0).choices(SENTENCES, k=99)), "ngram_dominance", 2048,
    ),
    "a long line after short ones": ("a\nb\nc\nd\ne\n" + "no " * 999, "periodic_tail", 1024),
    "numbered lines": (numbered("{}. Wait, let me check that."), "numbered_lines", 1024),
    "numbered steps that take turns, after honest work": (
        prose(900) + numbered("\n**Try {}:** It could be yes.", "Try {}: No, it is not that."),
        "numbered_lines", 3500,
    ),
    "babble": ("".join(random.Random(0).choices("ham o", k=3000)), "low_entropy", 1024),
}  # fmt: skip
HONEST = {
    "prose": prose(6000),
    "a table": "".join(
        f"| {n} | widget, blue, in stock at the depot | 9.99 |\n" for n in range(200)
    ),
    "a table of wide rows": "".join(f"|{n}|{' none |' * 30}\n" for n in range(40)),
    "a truth table": "".join(f"|{'|'.join(row)}|\n" for row in itertools.product("01", repeat=8)),
    "records on one line": "".join(
        f'{{"id": {n}, "state": "not yet started"}}, ' for n in range(200)
    ),
    "numbered working": numbered("{0}. Then x is {0}, which is still too small."),
    "a numbered search": numbered("{}: odd", "{}: even"),
    "a numbered list of findings": "".join(
        f"{n}. That line {'has a fault in it' if n * n % 97 < 30 else 'looks right to me'}.\n"
        for n in range(1, 200)
    ),
    "comma-separated rows": numbered("{},not yet started by anyone,0"),
    "a passage written again": prose(1200) + "Once more:" + prose(1200) + prose(900, 1),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_circling_thought_is_closed(name):
    text, reason, by = LOOPS[name]
    count, intervention, report = watch(text)
    assert 1024 <= count <= by
    assert VOCABULARY.decode(intervention.force) == "\n</think>"
    assert (report["action"], report["reason"]) == ("force-close", reason)


@pytest.mark.parametrize("prompt", [THINKING, ANSWERING])
@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_left_alone(name, prompt):
    assert watch(HONEST[name], prompt) == (None, None, {"triggered": False})


def test_an_answer_may_number_one_line_as_often_as_it_was_asked_to():
    assert watch(numbered("{}. I will not talk in class."), ANSWERING)[1] is None


@pytest.mark.parametrize(
    "case",
    [{"prompt": ANSWERING}, {"guard": "stop"}, {"interventions": 0}, {"max_tokens": 1026}],
    ids=["in the answer", "by request", "no interventions left", "no room for an answer"],
)
def test_a_loop_that_cannot_be_closed_is_stopped(case):
    _, intervention, report = watch("Wait, no. " * 300, **case)
    assert (intervention.stop, report["action"]) == ("loop_guard", "stop")


def test_an_end_inside_a_thought_closes_it_unless_a_call_was_made():
    _, intervention, report = watch("<think>Done.<|im_end|>", ANSWERING)
    assert intervention.force
    assert report["reason"] == "end_in_reasoning"
    assert watch("Done.</think>Yes<|im_end|>")[1] is None
    assert watch("The tag <think> opens a thought.<|im_end|>", ANSWERING)[1] is None


@pytest.mark.parametrize("options", [{"window": 700}, {"min_tokens": 10}, {"max_period": 700}])
def test_settings_that_could_never_fire_are_refused(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        watch("", **options)


def test_such_settings_are_refused_before_the_model_is_looked_for():
    with pytest.raises(ConfigError, match=r"--reasoning-loop-window is 700.* 768"):
        Engine.load("absent.gguf", reasoning_loop_window=700)


class Circling:
    """Makes the model go round until its thought is closed, and then answer."""

    active = True

    def __init__(self):
        self.tokens = itertools.cycle(b"Wait. ")

    def restrict(self, logits):
        logits[np.arange(len(logits)) != next(self.tokens)] = -np.inf

    def advance(self, token):
        if VOCABULARY.decode([token]) == "</think>":
            self.tokens = iter([*b"Yes", VOCABULARY.eos])


def test_an_embedder_gets_an_answer_and_is_told(tmp_path):
    path = write_tiny_model(tmp_path / "tiny.gguf", width=64, heads=2)
    with Engine.load(path, backend="cpu", threads=1) as engine:
        result = engine.generate("<think>", constraint=Circling())
        free = engine.generate(
            "<think>", constraint=Circling(), max_tokens=1100, reasoning_loop_guard="off"
        )
    assert result.text.endswith("\n</think>Yes")
    assert result.stop_type == "eos"
    assert "circles" in result.reports["loop_guard"]["notice"]
    assert (free.stop_detail, free.reports) == ("token_limit", {})
