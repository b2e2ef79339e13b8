"""DFlash2 against z-lab's own drafts: logits, the selector's scores and what the target accepts."""

import contextlib

import numpy as np
import pytest
from bee_spec_dflash.strategy import plan

from bee_core import Engine
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Budget, Committed, DraftRequest, StrategyContext
from bee_core.host_rows import HostRows
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import installed
from bee_core.testing.tiny_models import describe


@pytest.fixture
def folder(shared):
    return shared / "fixtures/families/dflash2-qwen35"


@pytest.mark.parametrize("name", ["", "upstream.gguf"])
def test_logits_and_the_selectors_scores_match_z_lab(shared, folder, each_backend, name):
    expected, path = np.load(folder / "expected.npz"), folder / name
    tokens, hidden = expected["tokens"].astype(np.int32), expected["target_hidden"].astype("f4")
    target = describe(open_gguf(shared / "fixtures/qwen35.gguf"))
    settings = installed().settings(threads=1).replace(spec_draft_model=str(path))
    file, limits = open_gguf(path) if name else None, Limits(1, 512, 128, 16, 16)
    drafter = plan(StrategyContext(settings, target, None, limits, file))
    starts = expected["starts"].tolist()
    with contextlib.closing(each_backend.open(settings)) as device:
        strategy = drafter.open(device.load(drafter.program))
        for turn, (start, stop) in enumerate(zip([0, *starts], starts, strict=False)):
            run = Committed(0, start, tokens[start:stop])
            strategy.observe([run], HostRows(hidden[start:stop]), prefill=not start)
            request = DraftRequest(0, tokens[: stop + 1], Budget(7, branches=7))
            logits = strategy.logits([request], [7]).numpy()
            np.testing.assert_allclose(logits, expected["draft_logits"][turn], atol=0.05, rtol=0)
            (proposal,) = strategy.propose([request])
            assert proposal.tokens == expected["draft_tokens"][turn].tolist()
            # The last candidate may differ in float16, so compare the likeliest two.
            likely = proposal.distributions.log_probabilities
            scores = -np.sort(-expected["selector_scores"][turn])
            np.testing.assert_allclose(
                likely[:, 0] - likely[:, 1], scores[:, 0] - scores[:, 1], atol=0.1
            )


def test_the_target_accepts_what_z_labs_does_and_its_text_stays(shared, folder, each_backend):
    expected = np.load(folder / "expected.npz")
    registry = Registry.discover()
    registry.backends[each_backend.name] = each_backend
    starts, tokens = expected["starts"], expected["tokens"].tolist()
    count = int(sum(expected["accepted"])) + len(starts) + 1

    def reply(**options):
        settings = registry.settings(
            model=str(shared / "fixtures/qwen35.gguf"), spec_draft_model=str(folder), ctx_size=512,
            backend=each_backend.name, threads=1, spec_dm_adaptive=False, **options,
        )  # fmt: skip
        with Engine(settings, registry) as engine:
            return engine.generate(tokens[: starts[0]], temperature=0, max_tokens=count)

    chain, tree = reply(), reply(spec_branch_budget=8)
    assert chain.tokens == tree.tokens == tokens[starts[0] :][:count]
    assert chain.timings["draft_n_accepted"] == sum(expected["accepted"])
    assert tree.timings["draft_n_accepted"] >= chain.timings["draft_n_accepted"]
