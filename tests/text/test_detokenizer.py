from hypothesis import given
from hypothesis import strategies as st

from bee_core.text.detokenizer import Detokenizer


def stream(detokenizer, tokens):
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_characters_come_out_whole(tokenizer):
    pieces = stream(Detokenizer(tokenizer), "a中😀".encode())
    assert pieces == ["a", "", "", "中", "", "", "", "😀", ""]


@given(st.binary())
def test_any_bytes_give_what_decoding_them_at_once_does(tokenizer, data):
    assert "".join(stream(Detokenizer(tokenizer), data)) == data.decode(errors="replace")


def test_text_is_held_only_while_it_may_be_a_stop(tokenizer):
    detokenizer = Detokenizer(tokenizer, stop=["aab", ""])
    assert stream(detokenizer, b"xaaac a") == ["x", "", "", "a", "aac", " ", "", "a"]
    assert detokenizer.stopped_on is None


@given(st.text("the é", max_size=30), st.lists(st.text("the é", min_size=1, max_size=3)))
def test_output_ends_before_the_first_stop_however_it_is_tokenized(tokenizer, text, stops):
    expected, reason = text, None
    for end in range(1, len(text) + 1):
        if endings := [stop for stop in stops if text[:end].endswith(stop)]:
            reason = max(endings, key=len)
            expected = text[: end - len(reason)]
            break
    for tokens in (text.encode(), tokenizer.encode(text)):
        detokenizer = Detokenizer(tokenizer, stops)
        assert ("".join(stream(detokenizer, tokens)), detokenizer.stopped_on) == (expected, reason)


def test_control_tokens_show_only_on_request(tokenizer):
    tokens = tokenizer.encode("a<|im_start|>")
    assert "".join(stream(Detokenizer(tokenizer), tokens)) == "a"
    assert "".join(stream(Detokenizer(tokenizer, special=True), tokens)) == "a<|im_start|>"
