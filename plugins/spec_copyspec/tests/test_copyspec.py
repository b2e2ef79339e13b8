import numpy as np
import pytest
from bee_spec_copyspec._index import Index
from bee_spec_copyspec.copier import Copier
from bee_spec_copyspec.strategy import CopySpec
from hypothesis import given
from hypothesis import strategies as st

from bee_core.contracts.strategy import Budget, Committed, DraftRequest

NEWLINE = 1


def ints(tokens):
    return np.array(tokens, np.int32)


def lines(count, seed=0):
    """Lines of nine tokens, which share only their newline."""
    words = np.random.default_rng(seed).permutation(np.arange(100, 5000)).tolist()
    return [[*words[8 * line : 8 * line + 8], NEWLINE] for line in range(count)]


def flat(rows):
    return [token for row in rows for token in row]


def replay(prompt, reply, limit=16):
    """Steps and rejected rows, were the target to give `reply`."""
    copier, text = Copier(), prompt + reply
    length, steps, wasted = len(prompt) + 1, 0, 0
    while length < len(text):
        draft = copier.draft(ints(text[:length]), min(limit, len(text) - length))
        accepted = next((i for i, t in enumerate(draft) if t != text[length + i]), len(draft))
        length, steps, wasted = length + accepted + 1, steps + 1, wasted + len(draft) - accepted
    return steps, wasted


def search(tokens):
    def length(place):
        pairs = zip(reversed(tokens[:place]), reversed(tokens), strict=False)
        return next((i for i, (a, b) in enumerate(pairs) if a != b), place)

    best, place = max(((length(place), place) for place in range(len(tokens))), default=(0, 0))
    return (place, best) if best >= 3 else (0, 0)


@given(st.lists(st.lists(st.integers(-1, 1), max_size=8), max_size=4))
def test_index_finds_the_longest_then_the_latest_match(pieces):
    index, tokens = Index(), []
    for piece in pieces:
        index.extend(ints(piece))
        tokens += piece
        assert index.longest() == search(tokens)


def test_index_survives_growth_and_sees_past_many_short_matches():
    passage = flat(lines(4))
    decoys = flat([9000 + i, *passage[27:30]] for i in range(1000))
    index = Index()
    for piece in (passage, decoys[:1500], decoys[1500:], passage[:30]):
        index.extend(ints(piece))
    assert index.longest() == (30, 30)


def test_a_plain_copy_soon_runs_at_full_depth():
    file = flat(lines(40))
    steps, wasted = replay([*file, 2], file)
    assert steps <= len(file) / 17 + 6
    assert wasted == 0


@pytest.mark.parametrize(
    ("edit", "new_tokens"),
    [
        (lambda line: [*line[:3], 7, *line[4:]], 1),
        (lambda line: [*line[:3], 7, 8, 9, *line[5:]], 3),
        (lambda line: [7, 8, 9, 10, 11, NEWLINE, *line], 6),
        (lambda line: [], 0),
    ],
    ids=["renamed", "renamed longer", "line inserted", "line deleted"],
)
def test_copying_resumes_straight_after_an_edit(edit, new_tokens):
    file = lines(40)
    edited = [*file[:20], edit(file[20]), *file[21:]]
    unedited, _ = replay(flat(file), flat(file))
    assert replay(flat(file), flat(edited))[0] <= unedited + new_tokens + 2


@pytest.mark.parametrize("new", [[7], [7, 8, 9], [50, 51, 7], [50]])
def test_a_rename_is_learnt_from_its_first_use(new):
    def file(name):
        return flat(lines(40)[:3]) + flat([*line[:4], *name, *line[4:]] for line in lines(40)[3:])

    steps, _ = replay(file([50, 51]), file(new))
    assert steps <= len(file(new)) / 17 + 12


def test_an_edit_made_once_is_not_forced_on_the_rest():
    file = [[*line[:4], 50, *line[4:]] for line in lines(40)]
    edited = [*file[:5], [7 if token == 50 else token for token in file[5]], *file[6:]]
    assert replay(flat(file), flat(edited))[0] <= replay(flat(file), flat(file))[0] + 5


def test_a_file_escaped_for_a_tool_call_is_copied_at_nearly_full_depth():
    def file(*newline):
        return flat([*line[:-1], *newline, 20 + n % 3] for n, line in enumerate(lines(60)))

    steps, _ = replay(file(NEWLINE), file(7, 8))
    assert steps <= len(file(7, 8)) / 17 + 18


def test_a_numbered_listing_takes_under_two_steps_a_line_and_wastes_little():
    file = lines(60)
    listing = flat([*line[:-1], 2, 6000 + number, 3] for number, line in enumerate(file))
    steps, wasted = replay(listing, flat(file))
    assert steps < 2 * len(file)
    assert wasted < len(file)


def test_chance_matches_waste_few_rows():
    text = (np.random.default_rng(1).zipf(1.3, 3000) % 5000).tolist()
    steps, wasted = replay(text[:2000], text[2000:])
    assert wasted < 0.4 * steps


def test_a_short_cycle_is_drafted_beyond_the_end_of_the_text():
    assert Copier().draft(ints([4, 5, 6] * 8), 7) == [4, 5, 6, 4, 5, 6, 4]


def test_image_rows_are_never_drafted():
    text = list(range(10, 30))
    assert Copier().draft(ints([*text, 3, -1, -1, 4, *text]), 8) == [3]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=60), st.lists(st.integers(0, 59)))
def test_any_edits_of_repetitive_text_are_followed_without_fault(file, places):
    reply = [token + (i in places) for i, token in enumerate(file)] * 3
    assert replay(file, reply, limit=5)[0] < len(reply)


def test_slots_are_apart_and_forget_their_last_request():
    strategy, text = CopySpec(), list(range(10, 30))

    def propose(slot, tokens):
        return strategy.propose([DraftRequest(slot, ints(tokens), Budget(4))])[0]

    assert propose(0, text + text[:10]).tokens == text[10:14]
    assert propose(1, text[:10]) is None
    strategy.observe([Committed(0, 0, ints(text[:9]))], None, True)
    assert propose(0, text[:10]) is None
    strategy.restore(0, ints([5] * 9), None)
    assert propose(0, [5] * 10).tokens == [5] * 4
