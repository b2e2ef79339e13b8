from itertools import product

import numpy as np
import pytest
from bee_spec_ddtree.tree import DDTree, grow
from hypothesis import given
from hypothesis import strategies as st

from bee_core.contracts.strategy import Budget, Distributions, DraftRequest, Proposal

DEPTH, WIDTH = 4, 3
TOKENS = np.arange(DEPTH * WIDTH, dtype=np.int32).reshape(DEPTH, WIDTH)


def distributions(seed, conditional=False):
    chances = -np.sort(-np.random.default_rng(seed).dirichlet([0.7] * WIDTH, DEPTH))
    return Distributions(TOKENS, np.log(chances).astype(np.float32), conditional)


def paths(proposal):
    found = []
    for node, (token, parent) in enumerate(zip(proposal.tokens, proposal.parents, strict=True)):
        assert parent < node
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found


@given(
    seed=st.integers(0, 1000),
    ranks=st.lists(st.integers(0, WIDTH - 1), max_size=DEPTH),
    depth=st.integers(1, DEPTH),
    branches=st.integers(0, 150),
    top_k=st.sampled_from([None, 2]),
)
def test_branches_are_the_likeliest_paths_beside_the_chain(seed, ranks, depth, branches, top_k):
    rows = distributions(seed)
    chain = [int(TOKENS[row, rank]) for row, rank in enumerate(ranks)]
    on_chain = [tuple(chain[: n + 1]) for n in range(min(depth, len(chain)))]
    every = [path for n in range(depth) for path in product(*TOKENS[: n + 1, :top_k].tolist())]
    scores = rows.log_probabilities.ravel().tolist()
    every.sort(key=lambda path: -sum(scores[token] for token in path))
    expected = on_chain + [path for path in every if path not in on_chain][:branches]
    assert paths(grow(chain, rows, Budget(depth, branches), top_k)) == expected


@given(
    seed=st.integers(0, 1000),
    recent=st.lists(st.tuples(*(st.sampled_from(row) for row in TOKENS.tolist())), max_size=6),
    branches=st.integers(0, 40),
)
def test_a_token_that_repeats_a_phrase_has_ten_times_the_odds(seed, recent, branches):
    rows, recent = distributions(seed), [token for phrase in recent for token in phrase]
    chances = np.exp(rows.log_probabilities.astype(float))

    def chance(path):
        if not path:
            return 1.0
        before, depth = [*recent, *path[:-1]][-2:], len(path) - 1
        seen = [recent[start : start + 3] for start in range(len(recent))]
        odds = chances[depth] * [10 if [*before, token] in seen else 1 for token in TOKENS[depth]]
        return chance(path[:-1]) * odds[path[-1] % WIDTH] / odds.sum()

    every = [path for n in range(DEPTH) for path in product(*TOKENS[: n + 1].tolist())]
    best = sorted(map(chance, every), reverse=True)[:branches]
    tree = grow([], rows, Budget(DEPTH, branches), context=recent)
    assert [chance(path) for path in paths(tree)] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(("conditional", "branch"), [(False, 2), (True, 1)])
def test_phrases_count_only_where_rows_cannot_see_the_chain(conditional, branch):
    rows = Distributions(TOKENS[:1], np.log(np.float32([[0.5, 0.3, 0.2]])), conditional)
    image, surrogate, large = -1, 0xD800, 248_000
    text = np.int32([image, surrogate, large, 2, image, surrogate, large])
    draft = Proposal([0], distributions=rows)
    [tree] = DDTree(None).propose([DraftRequest(0, text, Budget(1, 1), earlier=[draft])])
    assert tree.tokens == [0, branch]


@pytest.mark.parametrize(("conditional", "third"), [(False, (1, 3)), (True, (0, 4))])
def test_rows_that_assume_the_chain_count_for_little_off_it(conditional, third):
    chances = np.log(np.array([[0.5, 0.4, 0.01], [0.8, 0.1, 0.01]], np.float32))
    tree = grow([0, 3], Distributions(TOKENS[:2], chances, conditional), Budget(2, 2))
    assert paths(tree) == [(0,), (0, 3), (1,), third]


def test_it_builds_on_the_proposal_that_has_distributions():
    def propose(*earlier):
        request = DraftRequest(0, TOKENS[0], Budget(2, 3), earlier=earlier)
        return DDTree(None).propose([request])[0]

    copied = Proposal([9, 9])
    assert propose(copied) is None
    assert len(propose(copied, Proposal([0, 3], distributions=distributions(0))).tokens) == 5
