import io
import itertools
import random
import sys
import threading
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bee_core import ModelError, RequestError, hookimpl
from bee_core.contracts.model import Architecture
from bee_core.contracts.vocabulary import Markers, Pretokenizer, TokenizerModel
from bee_core.contracts.weights import ModelFile
from bee_core.loading.convert_vocabulary import write_vocabulary
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.gguf_header import StringArray
from bee_core.loading.hub import fetch_checkpoint, fetch_model
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import tiny_file
from bee_core.text._merges import ListedMerger, StringTable
from bee_core.text.pretokenizers import PRETOKENIZERS
from bee_core.text.tokenizer import Tokenizer

END_OF_TEXT, START, END, THINK = 265, 266, 267, 268
FRAGMENTS = [
    *"abtheAZ   \n\n\t\r'0123456789.,!?-_=+<>|/\\$(){}\0\x04\x1c\x85\xa0\u2028\u3000²½٣",
    *("'s", "'LL", " the", "    ", "é", "e\u0301", "Größe", "Привет", "中文", "かな", "한글"),
    *(
        "مرحبا",
        "हिन्दी",
        "ไทย",
        "😀",
        "👩\u200d👩\u200d👧",
        "🇯🇵",
        "def f(x):\n    return x**2",
        "camelCase",
    ),
]


def mixed_texts(count, extra=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*FRAGMENTS, *extra], k=rng.randrange(30))) for _ in range(count)]


def changed(**keys):
    return Tokenizer(tiny_file(metadata={f"tokenizer.ggml.{k}": v for k, v in keys.items()}))


def learned_vocabulary():
    """Tokens that merge the test's texts across every kind of boundary, so a wrong cut shows."""
    tokens = tiny_file().metadata["tokenizer.ggml.tokens"][:256]
    rng, merges = random.Random(0), []
    for text in mixed_texts(150):
        symbols = [tokens[byte] for byte in text.encode()]
        for _ in range(len(symbols) // 2):
            at = rng.randrange(len(symbols) - 1)
            pair = tuple(symbols[at : at + 2])
            symbols[at : at + 2] = ["".join(pair)]
            if symbols[at] not in tokens:
                tokens.append(symbols[at])
                merges.append(pair)
    return tokens, merges


@pytest.mark.parametrize(
    "name", ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"]
)
def test_byte_level_equals_the_tokenizers_library(name):
    (tokens, merges), family = learned_vocabulary(), PRETOKENIZERS[name]
    vocab = {token: index for index, token in enumerate(tokens)}
    model = tokenizers.models.BPE(vocab, merges, byte_level=True, ignore_merges=family.whole_words)
    library, steps = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    library.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
    )
    library = library.compile()
    ours = changed(pre=name, tokens=tokens, merges=list(map(" ".join, merges)), token_type=None)
    for text in mixed_texts(300):
        assert ours.encode(text) == library.encode(text).ids, text


@pytest.mark.parametrize(("byte_fallback", "space_prefix"), [(True, True), (False, False)])
def test_converted_sentencepiece_equals_its_library(tmp_path, byte_fallback, space_prefix):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(mixed_texts(300)),
        model_writer=trained,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=byte_fallback,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    write_vocabulary(writer, tmp_path, 512, ())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    ours = Tokenizer(open_gguf(tmp_path / "vocabulary.gguf"))
    library = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    for text in mixed_texts(300, extra=["ж", "🐝", "</s>"]):
        tokens = ours.encode(text, parse_special=False)
        if byte_fallback:
            assert ours.decode(tokens) == (text and " " + text)
        else:  # The library writes a run of unknown characters as one token.
            runs = itertools.groupby(tokens)
            tokens = [t for token, run in runs for t in (run if token else [token])]
        assert tokens == library.encode(text, add_bos=True), text


@given(st.text())
def test_any_text_comes_back(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, parse_special=False)) == text


def test_control_tokens_are_optional_and_tags_are_not(tokenizer):
    text = "<|im_start|>a<think>"
    assert tokenizer.encode(text) == [START, ord("a"), THINK]
    plain = tokenizer.encode(text, parse_special=False)
    assert (START not in plain, plain[-1], tokenizer.decode(plain)) == (True, THINK, text)
    assert tokenizer.decode([START, ord("a"), THINK]) == "a<think>"
    assert tokenizer.decode([START, ord("a"), THINK], special=True) == text


def test_bos_and_eos_are_added_once():
    tokenizer = changed(add_bos_token=True, add_eos_token=True)
    for text in ("a", "<|endoftext|>a<|im_end|>"):
        assert tokenizer.encode(text) == [END_OF_TEXT, ord("a"), END]
    assert tokenizer.encode("a", add_special=False) == [ord("a")]


def test_end_tokens_are_found_by_key_and_by_text():
    assert changed(eos_token_id=1, eot_token_id=2).end_tokens == {1, 2, END_OF_TEXT, END}
    tokens = [*tiny_file().metadata["tokenizer.ggml.tokens"], "</s>"]
    assert changed(tokens=tokens, token_type=None).end_tokens == {END_OF_TEXT, END}


def test_text_is_composed_where_the_file_asks(tokenizer):
    assert changed(**{"normalizer.nfc": True}).encode("e\u0301") == list("é".encode())
    assert tokenizer.encode("e\u0301") == list("e\u0301".encode())


def test_lone_surrogates_and_nul_do_no_harm(tokenizer):
    tokens = tokenizer.encode("a\0\ud800b\ud83d\ude00\udfff")
    assert tokenizer.decode(tokens) == "a\0\ufffdb😀\ufffd"


@pytest.mark.parametrize("letter", " a\n1=")
def test_a_huge_word_does_not_hang(tokenizer, letter):
    assert tokenizer.decode(tokenizer.encode(letter * 50_000)) == letter * 50_000


@pytest.mark.parametrize("token", [-1, 272, 2**70, "a", 1.5, None])
def test_ids_outside_the_vocabulary_are_refused(tokenizer, token):
    with pytest.raises(RequestError, match="0 to 271"):
        tokenizer.decode([np.int32(65), token])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"model": "rwkv"}, "'rwkv'"),
        ({"merges": None}, "merges"),
        ({"tokens": "abc"}, "tokens"),
        ({"token_type": np.ones(3)}, "token_type"),
        ({"eos_token_id": 9999}, "eos"),
    ],
)
def test_unusable_vocabularies_are_named(keys, cause):
    with pytest.raises(ModelError, match=cause):
        changed(**keys)


def test_a_plugin_brings_its_tokenizer_its_word_rules_and_its_markers():
    class Shouting:
        adds_bos = True

        def __init__(self, tokens):
            self.encode = lambda text: [tokens.find(letter) for letter in text.upper()]
            self.piece = bytes.lower

    markers = Markers(stop=("<think>",), never_stop=("<|endoftext|>",), strip_after=("</think>",))

    class Plugin:
        bee_tokenizers = hookimpl(lambda: [TokenizerModel("shouting", Shouting)])
        bee_pretokenizers = hookimpl(lambda: [Pretokenizer("letters", ("[a-z]",))])
        bee_architectures = hookimpl(lambda: [Architecture("novel", None, markers=markers)])

    registry = Registry.discover([Plugin], installed=False)

    def opened(key, value):
        return Tokenizer(tiny_file(metadata={key: value}), registry)

    shouting = opened("tokenizer.ggml.model", "shouting")
    assert shouting.encode("ab<think>", add_special=False) == [65, 66, THINK]
    assert shouting.decode([65, 66]) == "ab"
    assert opened("tokenizer.ggml.pre", "letters").encode(" the") == list(b" the")
    novel = opened("general.architecture", "novel")
    assert novel.end_tokens == {END, THINK}
    assert novel.encode("<think> x</think>\n x") == [THINK, 32, ord("x"), THINK + 1, ord("x")]


def test_a_file_without_a_vocabulary_is_refused():
    with pytest.raises(ModelError, match="language model"):
        Tokenizer(ModelFile(Path("mmproj.gguf"), {}, {}))


@pytest.mark.slow
def test_smollm2_equals_the_tokenizers_library():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = Tokenizer(open_gguf(fetch_model(name)))
    library = tokenizers.Tokenizer.from_file(fetch_checkpoint(name) / "tokenizer.json").compile()
    code = Path(random.__file__).read_text()
    for text in [code, *mixed_texts(5000, extra=["<|im_start|>", "<|im_end|>", "<|im_"])]:
        assert ours.encode(text) == library.encode(text).ids, text


def test_other_threads_run_while_a_huge_word_is_merged():
    merger, steps = ListedMerger(StringTable(StringArray.of(["a a"]).packed, 1)), []
    began, usual = threading.Event(), sys.getswitchinterval()

    def merge():
        began.set()
        while not steps and time.monotonic() < deadline:
            next(merger.merge(b"a" * 100_000))
        steps.append("merged")

    sys.setswitchinterval(100)  # The interpreter changes hands only where it is given up.
    try:
        deadline = time.monotonic() + 20
        (thread := threading.Thread(target=merge)).start()
        began.wait()
        steps.append("other")
        thread.join()
    finally:
        sys.setswitchinterval(usual)
    assert steps == ["other", "merged"]
