"""GBNF must match what it matches in llama.cpp: every text of the grammar, and no other."""

import functools
import itertools
import random

import pytest
from bee_replies.grammar import constraint, gbnf
from bee_replies.grammar.lark import Lark
from bee_replies.grammar.matchers import Matchers

from bee_core import RequestError
from bee_core.testing.tiny_models import tiny_file
from bee_core.text.tokenizer import Tokenizer

VOCABULARY = Tokenizer(tiny_file())
MATCHERS = Matchers(VOCABULARY, frozenset())
ARITHMETIC = r"""
root ::= (expr "=" ws term "\n")+
expr ::= term ([-+*/] term)*
term ::= [a-z] [a-z0-9_]* ws | [0-9]+ ws | "(" ws expr ")" ws
ws ::= [ \t\n]*
"""
LISTS = r"""
root ::= "[" ws (item ("," ws item)*)? "]" ws
item ::= root | "\"" [^"]* "\"" ws
ws ::= " "*
"""


@functools.cache
def lark_of(grammar):
    lark = Lark()
    return "\n".join([f"start: {gbnf.to_lark(grammar, lark, VOCABULARY)}", *lark.lines])


def matches(grammar, tokens):
    matcher = MATCHERS.compiled(lark_of(grammar)).deep_copy()
    return matcher.try_consume_tokens(list(tokens)) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s."\nword ::= [a-z]+', "cats.", "cat."),
        ('root ::= word "s." | "(" root ")"\nword ::= [a-z]+', "((sss.))", "(s.)"),
        (ARITHMETIC, "a+(1 )= 2\n\nb=c\n", "a+=2\n"),
        (LISTS, '["a]", [ ] ]', '["a",]'),
        (r'root ::= [\x41-\u0043\]\\-]{2,3} . "é\n"', "B-\\\né\n", "Bxé\n"),
        ('root ::= [^] | ""', "蜂", "ab"),
        ("root ::= <[10]> (!<[11]>)* <[11]>", "\nab\v", "\na\vb\v"),
        ('root ::= <think> [a-z]* </think> "!"', "<think>a</think>!", "<think>a!"),
        ('root ::= e\ne ::= e [-+] e | "-" e | e "!" | [0-9]', "-1!+--2-3!!", "1+!"),
    ],
)
def test_a_grammar_takes_its_texts(grammar, good, bad):
    assert matches(grammar, VOCABULARY.encode(good))
    assert not matches(grammar, VOCABULARY.encode(bad))


def test_strings_in_a_recursive_grammar_are_still_one_lexeme():
    """Or each of their characters would be a step of the parser, for every token of the mask."""
    terminals = [line for line in lark_of(LISTS).splitlines() if line[0].isupper()]
    assert any('"\\""' in line and "[^" in line for line in terminals)


def random_rule(rng, depth):
    """As GBNF, and as a function from the rules' texts to its own, up to five letters."""

    def joined(first, second):
        return {a + b for a in first for b in second if len(a + b) <= 5}

    kind = rng.choice("ttccnn" if depth == 0 else "ssssoo*+?2tn")
    if kind == "t":
        text = rng.choice(["a", "b", "c", "ab", "ca", "abc", ""])
        return f'"{text}"', lambda known: {text}
    if kind == "c":
        letters = rng.choice(["ab", "bc", "c"])
        return f"[{letters}]", lambda known: set(letters)
    if kind == "n":
        name = rng.choice(["root", "x", "y", "y"])
        return name, lambda known: known[name]
    (one, first), (two, second) = random_rule(rng, depth - 1), random_rule(rng, depth - 1)
    if kind == "s":
        return f"{one} {two}", lambda known: joined(first(known), second(known))
    if kind == "o":
        return f"({one} | {two})", lambda known: first(known) | second(known)
    least, most = {"*": (0, 5), "+": (1, 5), "?": (0, 1), "2": (2, 2)}[kind]

    def repeated(known):
        runs = itertools.accumulate([first(known)] * most, joined, initial={""})
        return set().union(*list(runs)[least:])

    return f"({one}){'{2}' if kind == '2' else kind}", repeated


@pytest.mark.parametrize("seed", range(40))
def test_random_grammars_match_exactly_the_texts_that_they_derive(seed):
    rng = random.Random(seed)
    rules = {name: (random_rule(rng, 2), rng.choice("abc")) for name in ("root", "x", "y")}
    grammar = "\n".join(f'{n} ::= {text} | "{end}"' for n, ((text, _), end) in rules.items())
    known, before = {name: set() for name in rules}, None
    while known != before:
        before, known = known, {n: texts(known) | {end} for n, ((_, texts), end) in rules.items()}
    every = ("".join(word) for size in range(6) for word in itertools.product("abc", repeat=size))
    assert {text for text in every if matches(grammar, text.encode())} == known["root"], grammar


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nb ::= (c', "line 2 is never closed"),
        ("root ::= missing", "no rule 'missing'"),
        (r'root ::= "\q"', "not a character"),
        ('root ::= "a"{3,2}', "count upwards"),
        ("root ::= <no such token>", "not one token"),
        ("root ::= " + "(" * 99, "nests"),
    ],
)
def test_a_fault_is_named(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        lark_of(grammar)


@pytest.mark.parametrize("rules", ['l ::= "a" ("," l)?', 'l ::= "a" "," l | "a"'])
def test_a_list_written_by_recursion_may_be_long(rules):
    assert matches(f"root ::= l\n{rules}", ",".join("a" * 2500).encode())


def test_a_grammar_that_is_too_slow_ends_its_own_reply(embedded, monkeypatch):
    monkeypatch.setattr(constraint.time, "thread_time", itertools.count(step=0.3).__next__)
    with pytest.raises(RequestError, match="too long for each token"):
        embedded("json").generate("a", grammar="root ::= [a-z]{99}")


def test_no_grammar_fails_once_its_reply_has_begun(embedded):
    engine = embedded("json")
    sums = "root ::= expr\nexpr ::= expr [-+*] expr | [0-9]"
    assert len(engine.generate("a", grammar=sums, max_tokens=900, ignore_eos=True).tokens) == 900
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(600)}}
    words = '{"p7": "a", "p599": "b"}'
    assert engine.generate("a", json_schema=schema, prefer=words).text == words
    tools, messages = [{"name": "f", "parameters": schema}], [{"role": "user", "content": "Hi"}]
    words = '<tool_call>{"name": "f", "arguments": {"p599": "b", "p7": "a"}}</tool_call>'
    result = engine.generate(engine.prepare(messages), tools=tools, prefer=words)
    assert (result.text, result.warnings) == (words, [])
