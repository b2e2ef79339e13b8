"""MTP drafts against their golden recordings, and through the engine."""

import contextlib
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from bee_spec_mtp import device_list, short_list
from bee_spec_mtp.strategy import Mtp, plan

from bee_core import ConfigError, Engine
from bee_core.cli.main import main
from bee_core.contracts.ops import Graph, Tap
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Budget, Committed, DraftRequest, StrategyContext
from bee_core.contracts.weights import Weight
from bee_core.host_rows import HostRows
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.plugins.registry import Registry
from bee_core.testing.conformance import strategy_checks
from bee_core.testing.driver import Feed, drive, installed
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import tiny_file, write_tiny_model

# Each recording's target, whether it is a drafter's own file, and the tolerance on its logits.
GOLDEN = {
    "qwen35-mtp": ("qwen35-mtp", False, 0.05),
    "qwen35moe-mtp": ("qwen35moe-mtp", False, 0.05),
    "gemma4-assistant": ("gemma4", True, 0.1),
}


class Golden:
    def __init__(self, shared, name):
        folder, (target, apart, self.tolerance) = shared / "fixtures/families", GOLDEN[name]
        self.path, self.drafter = (
            folder / f"{target}.gguf",
            folder / f"{name}.gguf" if apart else None,
        )
        self.arrays = np.load(folder / f"{name}.npz")
        self.tokens = self.arrays["tokens"].astype(np.int32)
        self.target = describe(installed(), open_gguf(self.path), installed().settings())

    @contextlib.contextmanager
    def drafting(self, backend, ops=frozenset(), **options):
        """draft(start) gives the proposal and the logits of each pass, after `start` tokens."""
        settings, limits = installed().settings(threads=1, **options), Limits(1, 512, 128, 16, 16)
        file = self.drafter and open_gguf(self.drafter)
        planned = plan(StrategyContext(settings, self.target, None, limits, file, ops=ops))
        taps = [Tap(x=self.target.layer_outputs[layer]) for layer in planned.taps]
        select = next(n for n, op in enumerate(self.target.graph.ops) if op.kind == "Select")
        with drive(REFERENCE, Graph((*self.target.graph.ops[:select], *taps))) as driver:
            tapped = driver.run(Feed(self.tokens), role="prefill").taps
        with contextlib.closing(backend.open(settings)) as device:
            runner, logits, done = device.load(planned.program), [], 0

            def forward(batch):
                output = runner.forward(batch)
                logits.extend([] if output.result is None else output.result.numpy().copy())
                return output

            def draft(start):
                nonlocal done
                logits.clear()
                run = Committed(0, done, self.tokens[done:start])
                strategy.observe([run], HostRows(tapped[done:start]), prefill=not done)
                done = start
                request = DraftRequest(0, self.tokens[: start + 1], Budget(3))
                return strategy.propose([request])[0], np.array(logits)

            strategy = planned.open(
                SimpleNamespace(
                    forward=forward, commit=runner.commit, reload=getattr(runner, "reload", None)
                )
            )
            yield draft


@pytest.fixture(params=GOLDEN)
def golden(request, shared):
    return Golden(shared, request.param)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.cuda)])
def each_chaining_backend(request):
    backend = installed().backends.get(request.param, REFERENCE)
    if not (probe := backend.probe(installed().settings())).available:
        pytest.skip(probe.description)
    return backend


def engine_on(backend, path, **options):
    registry = Registry.discover()
    registry.backends[backend.name] = backend
    options = {"ctx_size": 512, "threads": 1, "spec_dm_adaptive": False, **options}
    return Engine(registry.settings(model=str(path), backend=backend.name, **options), registry)


def test_three_chained_drafts_match_the_recording(golden, each_backend):
    with golden.drafting(each_backend, each_backend.ops) as draft:
        for turn, start in enumerate(golden.arrays["draft_starts"].tolist()):
            proposal, logits = draft(start)
            wanted = golden.arrays["draft_logits"][turn]
            np.testing.assert_allclose(logits, wanted, atol=golden.tolerance, rtol=0)
            assert proposal.tokens == golden.arrays["draft_tokens"][turn].tolist()


@pytest.mark.parametrize("most_on_host", [256, 0])
def test_the_short_list_holds_the_conversations_tokens(golden, monkeypatch, most_on_host):
    monkeypatch.setattr(short_list, "MOST_ON_HOST", most_on_host)
    with golden.drafting(REFERENCE, spec_mtp_short_list=32) as draft:
        for turn, start in enumerate(golden.arrays["draft_starts"].tolist()):
            proposal, logits = draft(start)
            listed = np.union1d(range(32 if most_on_host else 512), golden.tokens[: start + 1])
            wanted = golden.arrays["draft_logits"][turn, 0]
            assert proposal.tokens[0] == listed[wanted[listed].argmax()]
            assert logits.shape[1] == (32 if most_on_host else 512)


@pytest.mark.parametrize("name", ["qwen35-mtp", "qwen35moe-mtp"])
def test_a_chain_in_one_pass_matches_the_recording(shared, name):
    golden = Golden(shared, name)
    with golden.drafting(REFERENCE, REFERENCE.ops) as draft:
        for turn, start in enumerate(golden.arrays["draft_starts"].tolist()):
            wanted = golden.arrays["draft_logits"][turn]
            np.testing.assert_allclose(draft(start)[1], wanted, atol=golden.tolerance, rtol=0)


@pytest.mark.parametrize("name", ["qwen35-mtp", "qwen35moe-mtp"])
def test_the_target_accepts_what_the_recording_does(shared, each_backend, name):
    golden = Golden(shared, name)
    prompt, accepted = golden.arrays["prompt_tokens"].tolist(), golden.arrays["spec_accepted"]
    count = int(sum(accepted)) + len(accepted) + 1
    with engine_on(each_backend, golden.path, spec_type="draft-mtp") as engine:
        result = engine.generate(prompt, temperature=0, max_tokens=count)
    assert result.tokens == golden.arrays["greedy_tokens"][:count].tolist()
    assert result.timings["draft_n_accepted"] == sum(accepted)


def test_the_assistant_leaves_the_text_alone_under_a_lossy_cache_and_trees(shared, each_backend):
    golden, replies = Golden(shared, "gemma4-assistant"), []
    cache = {"cache_type_k": "q4_0", "cache_type_v": "q4_0", "kv_tail_tokens": 0}
    for drafting in ({}, {"spec_draft_model": str(golden.drafter), "spec_branch_budget": 4}):
        with engine_on(each_backend, golden.path, **cache, **drafting) as engine:
            prompt = np.resize(golden.tokens, 124).tolist()
            replies.append(engine.generate(prompt, seed=3, max_tokens=8, ignore_eos=True))
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].timings["draft_n"] > 3


def with_block(path, architecture="qwen35", alone=False):
    """A tiny model whose sixth layer is an MTP block, or that block alone."""
    rng, width = np.random.default_rng(0), 128
    source = tiny_file(architecture, layers=6, seed=1).weights
    block = {n.replace("blk.5", "blk.4"): w.floats() for n, w in source.items() if "blk.5" in n}
    block["blk.4.nextn.eh_proj.weight"] = rng.standard_normal((width, 2 * width)) / 16
    block |= {f"blk.4.nextn.{name}.weight": np.ones(width) for name in ("enorm", "hnorm")}
    if alone:
        block |= dict.fromkeys(name for name in tiny_file(architecture).weights if "blk." in name)
    keys = {f"{architecture}.block_count": 5, f"{architecture}.nextn_predict_layers": 1}
    return write_tiny_model(path, architecture, tensors=block, metadata=keys)


@pytest.mark.parametrize("places", [4096, 48, 8])
def test_whole_chains_are_the_drafts_that_the_host_would_make(
    tmp_path, each_chaining_backend, monkeypatch, places
):
    """The places are more than the tokens, are handed on between requests, or are too few."""
    monkeypatch.setattr(device_list, "PLACES", places)
    path, backend, drafts = with_block(tmp_path / "model.gguf"), each_chaining_backend, []
    propose, proposals = Mtp.propose, []

    def spy(mtp, requests):
        found = propose(mtp, requests)
        proposals.extend(
            (each.tokens.copy(), new.tokens) for each, new in zip(requests, found, strict=True)
        )
        return found

    monkeypatch.setattr(Mtp, "propose", spy)
    options = {"spec_type": "mtp", "parallel": 2}
    for ops, size in ((backend.ops - {"FeedBack"}, 0), (backend.ops, 32)):
        able = attrs.evolve(backend, ops=ops)
        with engine_on(able, path, spec_mtp_short_list=size, **options) as engine:
            for first in (60, 160):
                for start, count in ((first, 4), (first + 12, 7)):
                    engine.submit(list(range(start, start + 12)), temperature=0, max_tokens=count)
                while engine.step():
                    pass
        drafts.append({tokens.tobytes(): drafted for tokens, drafted in proposals})
        proposals.clear()
    assert drafts[0].keys() == drafts[1].keys()
    if places != 48:
        assert drafts[0] == drafts[1]
    for key, drafted in drafts[0].items():
        if drafted[0] in {*range(32), *np.frombuffer(key, np.int32)}:
            assert drafts[1][key][0] == drafted[0]


def test_the_devices_list_always_holds_the_tokens_of_the_sequences_it_covers(monkeypatch):
    monkeypatch.setattr(device_list, "PLACES", 12)
    head = Weight.from_array("head", np.arange(100)[:, None])
    listing, rng = device_list.Listing(head, head, 10), np.random.default_rng(0)
    on_device = listing.head.floats().copy()

    def reload(weight, rows):
        on_device[rows] = weight.slice_rows(rows.start, rows.stop).floats()

    lists, seen = device_list.DeviceList(listing, SimpleNamespace(reload=reload)), {}
    for slot in rng.integers(0, 3, 400).tolist():
        if slot not in seen or rng.random() < 0.2:
            lists.begin(slot)
            seen[slot] = set(range(10))
        tokens = rng.integers(0, 100, 2)
        lists.add(slot, tokens)
        seen[slot].update(tokens)
        slots = [each for each in seen if each == slot or rng.random() < 0.3]
        needed = set().union(*map(seen.get, slots))
        assert lists.covers(slots) == (len(needed) <= 22)
        assert len(needed) > 22 or needed <= set(on_device.ravel())
        np.testing.assert_array_equal(on_device.ravel(), listing.tokens)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_conformance_with_a_window_that_wraps(tmp_path, architecture):
    model = with_block(tmp_path / "model.gguf", architecture)
    for check in strategy_checks("mtp,copyspec", model=model, spec_mtp_ctx=100, threads=1):
        check.run()


def test_a_companion_drafts_as_the_files_own_block_does(tmp_path):
    cpu, prompt = installed().backends["cpu"], list(range(50))
    whole = with_block(tmp_path / "whole.gguf")
    companion = {"spec_draft_model": str(with_block(tmp_path / "mtp-model.gguf", alone=True))}
    plain = write_tiny_model(tmp_path / "model.gguf", "qwen35")
    with engine_on(cpu, whole, spec_type="mtp") as own, engine_on(cpu, plain, **companion) as other:
        assert own.strategies == other.strategies == ("mtp",)
        results = [each.generate(prompt, temperature=0, max_tokens=200) for each in (own, other)]
    counts = [(each.timings["draft_n"], each.timings["draft_n_accepted"]) for each in results]
    assert counts[0] == counts[1]


def test_a_missing_block_and_another_targets_are_refused(tmp_path):
    plain = write_tiny_model(tmp_path / "model.gguf", "qwen35", width=256)
    with pytest.raises(ConfigError, match=r"model.gguf has none.*--spec-draft-model"):
        Engine.load(plain, spec_type="mtp")
    with pytest.raises(ConfigError, match=r"another target.*hidden size 128.*256"):
        Engine.load(plain, spec_draft_model=with_block(tmp_path / "mtp.gguf", alone=True))


def chosen(path, **options):
    with Engine.load(path, threads=1, backend="cpu", ctx_size=2048, **options) as engine:
        return set(engine.strategies), engine.plan.total.host - engine.plan.checkpoints.host


def test_auto_takes_what_the_file_has_and_memory_allows(tmp_path, caplog):
    path = with_block(tmp_path / "model.gguf")
    assert chosen(path)[0] == chosen(path, spec_type="none")[0] == set()
    assert chosen(path, spec_type="auto")[0] == {"mtp", "copyspec"}
    plain = write_tiny_model(tmp_path / "plain.gguf", "qwen35")
    assert chosen(plain, spec_type="auto")[0] == {"copyspec"}
    assert chosen(path, spec_type="auto", spec_draft_model=plain)[0] == {"draft", "copyspec"}

    caplog.set_level("INFO", "bee")
    enough = chosen(path, spec_type="copyspec")[1]
    tight = {"max_memory": f"{enough // 2**20 + 1}M", "ctx_checkpoints": 0}
    assert chosen(path, spec_type="auto", **tight)[0] == {"copyspec"}
    assert "Not drafting with mtp: memory has no room" in caplog.text


def test_a_damaged_block_does_not_stop_a_model_that_nobody_asked_to_draft(tmp_path):
    block = {"blk.4.nextn.eh_proj.weight": np.ones((3, 3))}
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    path = write_tiny_model(tmp_path / "model.gguf", "qwen35", tensors=block, metadata=keys)
    assert chosen(path, spec_type="auto")[0] == {"copyspec"}


@pytest.mark.parametrize(("flags", "drafts"), [((), True), (("--spec-type", "none"), False)])
def test_bee_run_drafts_unless_told_not_to(tmp_path, capsys, flags, drafts):
    words = ["run", "-m", str(with_block(tmp_path / "m.gguf")), "-p", "x", "-n", "2", "-t", "1"]
    assert main([*words, *flags]) == 0
    assert ("drafting by" in capsys.readouterr().err) == drafts
