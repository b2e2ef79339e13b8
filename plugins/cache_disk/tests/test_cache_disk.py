"""Prompts across restarts: whatever happens to the files, the text is that of a cold run."""

import errno
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from bee_cache_disk import records
from bee_cache_disk.identity import identity

from bee_core import ConfigError, Engine, RequestError, hookimpl
from bee_core.contracts.prompt_store import PromptStoreContext
from bee_core.testing.conformance.graphs import attention_graphs
from bee_core.testing.driver import installed, make_program
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import write_tiny_model

OPTIONS = {"backend": "cpu", "threads": 1, "ctx_size": 2048, "cache_type_k": "q4_0"}
REQUEST = {"max_tokens": 12, "seed": 1}
SMALL = {"layers": 2, "width": 64, "heads": 2, "delta_dim": 32}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prompts"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def write(architecture, seed=0):
        path = tmp_path_factory.mktemp("model") / "m.gguf"
        return write_tiny_model(path, architecture, seed=seed, **SMALL)

    return write


@pytest.fixture
def model(tiny):
    return tiny("qwen3")


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def run(model, prompt, **options):
    """One life of an engine. Returns how much was cached, once the text has proved right."""
    with Engine.load(model, **{"cache_disk": 16, **OPTIONS, **options}) as engine:
        result = engine.generate(prompt, **REQUEST)
        assert result.tokens == engine.generate(prompt, cache_prompt=False, **REQUEST).tokens
    return result.timings["cache_n"]


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_conversation_goes_on_after_a_restart(tiny, folder, architecture):
    model, chat = tiny(architecture), [{"role": "user", "content": "Why? " * 150}]
    assert run(model, chat) == 0
    pages = {path.stat().st_ino for path in folder.glob("*.page")}
    chat += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Why? " * 50}]
    assert run(model, chat, parallel=3, ctx_size=4096, threads_batch=2) > 750
    later = {path.stat().st_ino for path in folder.glob("*.page")}
    assert (len(pages), len(later), pages < later) == (4, 7, True)  # Shared, not written again.
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_drafter_goes_on_too(model):
    def accepted():
        options = {"spec_draft_model": model, "spec_dm_adaptive": False, "cache_disk": 16}
        with Engine.load(model, **options, **OPTIONS) as engine:
            timings = engine.generate(tokens(500), max_tokens=30, temperature=0).timings
        return timings["cache_n"], timings["draft_n_accepted"]

    (_, cold), warm = accepted(), accepted()
    assert cold > 0
    assert warm == (499, cold)


def test_nothing_is_written_unless_asked_for(model, folder):
    assert run(model, tokens(500), cache_disk=0) == 0
    assert not folder.exists()
    with Engine.load(model, cache_disk=16, **OPTIONS) as engine:
        engine.generate(tokens(500), cache_prompt=False, **REQUEST)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "other", [{"cache_type_k": "q8_0"}, {"rope_freq_base": 777}, {"kv_tail_tokens": 64}, {}]
)
def test_prompts_of_another_model_or_setting_are_ignored(model, tiny, caplog, other):
    run(model, tokens(500))
    assert run(model if other else tiny("qwen3", seed=7), tokens(500), **other) == 0
    assert "another model" in caplog.text
    assert run(model, tokens(500)) == 499


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["page", "prompt"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: os.truncate(path, 40)])
def test_damage_costs_one_prefill(model, folder, caplog, kind, harm):
    run(model, tokens(500))
    with Engine.load(model, cache_disk=16, **OPTIONS) as engine:
        harm(next(folder.glob(f"*.{kind}")))
        assert engine.generate(tokens(500), **REQUEST).timings["cache_n"] == 0
    assert "is ignored" in caplog.text
    assert run(model, tokens(500)) == 499


def test_pages_that_another_fragment_ordered_are_not_taken_for_ones_own(model):
    def of(fragment):
        encoding = attrs.evolve(installed().encoding("q8_0", 32, "cpu"), kernels=fragment)
        program = make_program(REFERENCE, attention_graphs(head_dim=32), keys=encoding)
        others = {"strategies": (), "device": "card", "versions": {}, "page_bytes": 0}
        return identity(PromptStoreContext(settings={"model": model}, programs=[program], **others))

    assert of("one order") == of("one order") != of("another")


def test_the_least_recently_used_prompts_make_room(model, folder, caplog):
    for seed in range(4):
        run(model, tokens(400, seed), cache_disk=1)
        assert run(model, tokens(400), cache_disk=1) == 399
        assert stored_bytes(folder) <= 2**20
    assert run(model, tokens(400, 1), cache_disk=1) == 0
    run(model, tokens(2000), cache_disk=1, cache_type_k="f32", cache_type_v="f32")
    assert "is not kept" in caplog.text


def test_a_full_disk_loses_nothing_else(model, folder, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(model, tokens(500))
    before = set(folder.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    assert run(model, tokens(500, 1)) == 0
    assert "No space left" in caplog.text
    assert set(folder.iterdir()) == before
    assert run(model, tokens(500)) == 499


KILLED = """
import os, signal, sys
from bee_core import Engine
writes = iter(range(int(sys.argv[2])))
os.fsync = lambda _: next(writes, None) is None and os.kill(os.getpid(), signal.SIGKILL)
with Engine.load(sys.argv[1], cache_disk=16, **{options}) as engine:
    engine.generate({prompt}, max_tokens=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 2])  # In the last page; in the state.
def test_a_kill_during_a_save(model, folder, writes):
    program = KILLED.format(options=OPTIONS, prompt=tokens(500))
    killed = subprocess.run([sys.executable, "-c", program, model, str(writes)], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(folder.glob("*.partial"))
    assert [run(model, tokens(500)) for _ in range(2)] == [0, 499]
    assert not list(folder.glob("*.partial"))


def test_loading_gives_way_to_running_replies_and_serves_all_choices(model):
    run(model, tokens(1200))
    with Engine.load(model, cache_disk=16, parallel=4, **OPTIONS) as engine:
        choices = [engine.submit(tokens(1200), **REQUEST) for _ in range(2)]
        engine.submit(tokens(1200), **REQUEST).cancel()
        while engine.step():
            pass
        assert [each.counters.evaluated for each in choices] == [1, 1]
    with Engine.load(model, cache_disk=16, parallel=4, **OPTIONS) as engine:
        rivals = [engine.submit(tokens(1200, seed), **REQUEST) for seed in (0, 1)]
        while engine.step():
            pass
        assert rivals[0].result.tokens == choices[0].result.tokens
        assert len(engine.logits(tokens(2048, 2), first=2047)) == 1  # No page has leaked.


def test_a_backend_that_cannot_copy_pages_is_refused(model):
    plugin = SimpleNamespace(bee_backends=hookimpl(lambda: [REFERENCE]))
    with pytest.raises(ConfigError, match=r"reference.*--cache-disk"):
        Engine.load(model, plugins=[plugin], backend="reference", cache_disk=16)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_slot_is_saved_restored_and_erased(tiny, tmp_path, architecture):
    model, path = tiny(architecture), tmp_path / "slot.bin"
    with Engine.load(model, **OPTIONS) as engine:
        running = engine.submit(tokens(500), **REQUEST)
        engine.step()
        assert engine.save_slot(0, path) == 511  # The last token was never run.
        longer = [*tokens(500), *running.result.tokens, 1, 2]
        expected = engine.generate(longer, cache_prompt=False, **REQUEST).tokens
    with Engine.load(model, parallel=2, **OPTIONS) as engine:
        assert engine.restore_slot(1, path) == 511
        result = engine.generate(longer, **REQUEST)
        assert (result.timings["cache_n"], result.tokens) == (511, expected)
        assert engine.generate(tokens(500), **REQUEST).timings["cache_n"] == 499
        assert [engine.erase_slot(slot) > 0 for slot in (0, 1)].count(True) >= 1
        assert engine.generate(tokens(500), **REQUEST).timings["cache_n"] == 0


def test_a_slots_file_that_does_not_suit_is_refused(model, tmp_path):
    path = tmp_path / "slot.bin"
    with Engine.load(model, **OPTIONS) as engine:
        engine.generate(tokens(500), **REQUEST)
        engine.save_slot(0, path)
        whole = path.read_bytes()
        newer = whole.replace(b"BEEPROMPT\x01", b"BEEPROMPT" + bytes([records.VERSION + 1]))
        for data, fault in ((whole[:-1], "damaged"), (whole[:99], "damaged"), (newer, "version")):
            (tmp_path / "bad").write_bytes(data)
            with pytest.raises(RequestError, match=fault):
                engine.restore_slot(0, tmp_path / "bad")
        with pytest.raises(RequestError, match="No such file"):
            engine.restore_slot(0, tmp_path / "absent")
        assert engine.generate(tokens(500), **REQUEST).timings["cache_n"] == 499
    with (
        Engine.load(model, **OPTIONS | {"cache_type_k": "f16"}) as engine,
        pytest.raises(RequestError, match="another model, cache type"),
    ):
        engine.restore_slot(0, path)
