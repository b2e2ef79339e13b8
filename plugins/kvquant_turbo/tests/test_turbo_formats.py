import itertools

import numpy as np
import pytest
from bee_kvquant_turbo import SUMMARIES, trellis
from bee_kvquant_turbo.codebook import block_scales, trained
from bee_kvquant_turbo.format import turbo_format

from bee_core import ConfigError
from bee_core.testing.conformance import as_test, codec_checks

# Bytes in a block of 128 values and of 64, and the most squared error on Gaussian vectors.
EXPECTED = {
    "turbo2": (34, 18, 0.121),
    "turbo3": (50, 26, 0.035),
    "turbo4": (66, 34, 0.0096),
    "turbo2_tcq": (36, 19, 0.080),
    "turbo3_tcq": (52, 27, 0.021),
}

test_conformance = as_test(
    [check for name in SUMMARIES for check in codec_checks(name, backends=["cpu"], threads=1)]
)


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_page_is_its_blocks_and_a_mean(name):
    wide, narrow, _ = EXPECTED[name]
    for head_dim, token_bytes in ((64, narrow), (128, wide), (256, 2 * wide)):
        assert turbo_format(name, head_dim).nbytes == 128 * token_bytes + 2 * head_dim


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", SUMMARIES)
def test_squared_error_on_gaussian_vectors(name, size):
    blocks = np.random.default_rng(1).standard_normal((400, size), np.float32)
    blocks /= np.linalg.norm(blocks, axis=1, keepdims=True)
    book = trained(name)
    chosen = book.levels[book.indices(*book.choose(blocks))]
    errors = np.square(chosen * block_scales(blocks, chosen)[:, None] - blocks).sum(axis=1)
    assert errors.mean() <= EXPECTED[name][2]


@pytest.mark.parametrize("name", SUMMARIES)
def test_levels_suit_the_integer_kernels(name):
    levels = trained(name).levels
    assert (np.diff(levels) > 0).all()
    assert (levels == -levels[::-1]).all()
    assert (levels == levels.astype(int)).all()
    assert levels[-1] <= 63


def test_the_search_finds_the_best_of_all_paths(monkeypatch):
    monkeypatch.setattr(trellis, "RUN", 5)  # Short enough to try every start and every symbol.
    levels = trained("turbo2_tcq").levels
    every = np.array(list(itertools.product(range(256), *[range(4)] * 5)), np.uint8)
    candidates = levels[trellis.level_indices(every[:, 1:], every[:, 0])]
    targets = np.random.default_rng(2).normal(0, 30, (20, 5)).astype(np.float32)
    found = levels[trellis.level_indices(*trellis.search(targets, levels))]
    for target, path in zip(targets, found, strict=True):
        best = np.square(candidates - target).sum(axis=1).min()
        assert np.square(path - target).sum() == pytest.approx(best, rel=1e-5)


def test_an_offset_common_to_a_page_costs_nothing():
    page_format = turbo_format("turbo3", 64)
    noise = np.random.default_rng(3).standard_normal((128, 64))
    values = (noise + 50).astype(np.float16).astype(np.float32)
    assert np.square(page_format.decode(page_format.encode(values, 0)) - values).mean() < 0.035


@pytest.mark.parametrize(("head_dim", "way_out"), [(80, "f16"), (96, "q4_0"), (576, "f16")])
def test_other_head_sizes_are_refused_with_a_type_that_works(head_dim, way_out):
    with pytest.raises(ConfigError, match=rf"turbo3.*64.*{head_dim}.*{way_out}"):
        turbo_format("turbo3", head_dim)
