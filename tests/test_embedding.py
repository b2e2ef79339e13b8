"""What an embedding program relies on: a light import, no leaks, the threading rules."""

import gc
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import bee_core
from bee_core import Engine

HEAVY = {
    *("cuda", "cupy", "torch"),
    *("llguidance", "prometheus_client", "starlette", "uvicorn"),
    *("httpx", "huggingface_hub", "requests"),
    *("PIL", "matplotlib"),
}
CHAT = [{"role": "user", "content": "ab " * 100}]  # Long enough to seal and read a page.


def python(source, *arguments):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "use", ["pass", "bee_core.Engine.load(sys.argv[1], backend='cpu').generate('x', max_tokens=2)"]
)
def test_no_gpu_server_or_hub_library_is_imported(use, tiny):
    modules = python(f"import sys, bee_core; {use}; print(*sys.modules)", tiny()).split()
    assert "bee_core" in modules
    assert not HEAVY & set(modules)


def test_sources_that_hide_the_installed_package_say_so(tmp_path):
    package = Path(bee_core.__file__).parent
    shutil.copytree(package, tmp_path / "bee_core", ignore=shutil.ignore_patterns("*.so"))
    # Without `site`, an editable install cannot supply the missing modules.
    command = [sys.executable, "-S", "-c", "import bee_core"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert re.search(rf"ImportError: {tmp_path}.*another folder.*make install", done.stderr)


@pytest.fixture
def no_collector():
    """Closing must free by itself, without waiting for the collector of cycles."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    ("architecture", "cache", "strategies"),
    [("llama", "f16", "none"), ("qwen3", "turbo3", "dflash,ddtree"), ("qwen35", "q4_0", "draft")],
)
def test_twenty_loads_leave_memory_threads_and_files_level(
    tiny, random_dflash, architecture, cache, strategies
):
    model, process, closed = tiny(architecture, hidden=2048), psutil.Process(), []
    options = {"backend": "cpu", "threads": 2, "ctx_size": 1024, "spec_type": strategies}
    options |= {"cache_type_k": cache, "cache_type_v": cache}
    if strategies != "none":
        options["model_draft"] = model if strategies == "draft" else random_dflash(architecture)

    def cycle():
        with Engine.load(model, **options) as engine:
            timings = engine.generate(CHAT, max_tokens=8).timings
            assert ("draft_n" in timings) == (strategies != "none")
        closed.append(engine)  # Nor may it wait for the last reference to go.
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    memory, *counts = [cycle() for _ in range(3)][-1]  # Imports and the allocator settle.
    later = [cycle() for _ in range(20)]
    assert [rest for _, *rest in later] == [counts] * 20
    # One copy of the weights is 3 MB, so keeping a tenth of it each time would show.
    assert later[-1][0] - memory < 6 << 20


def test_two_engines_run_at_once_as_they_do_alone(load):
    def answer(engine):
        return engine.generate(CHAT, max_tokens=50, seed=1, cache_prompt=False).tokens

    engines = [load("llama", threads=2), load("qwen35", threads=2)]
    alone = [answer(engine) for engine in engines]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, engines)) == alone


def test_a_listener_may_submit_and_cancel_but_not_wait(load):
    engine, submitted, faults = load(), [], []

    def listener(generation):
        if generation.done:
            return
        for call in (engine.step, engine.close, lambda: engine.logits("x")):
            with pytest.raises(RuntimeError) as fault:
                call()
            faults.append(fault)
        submitted.append(engine.submit("y", max_tokens=3))
        generation.cancel()

    assert engine.generate("x", listener=listener).stop_type == "cancelled"
    while engine.step():
        pass
    assert len(faults) == 3
    assert [len(generation.result.tokens) for generation in submitted] == [3]


def test_closing_cancels_the_running_and_the_queued(load):
    engine = load(parallel=1)
    running, queued = engine.stream("x"), engine.stream("y")
    next(running)
    engine.close()
    assert (running.result.stop_type, queued.result.stop_type) == ("cancelled", "cancelled")
    assert (len(running.result.tokens), len(queued.result.tokens)) == (1, 0)


def test_another_thread_may_close_a_stream(load):
    stream = load(ctx_size=4096).stream("x")
    with ThreadPoolExecutor(1) as pool:
        for _ in stream:
            pool.submit(stream.close).result()
    assert (stream.result.stop_type, len(stream.result.tokens)) == ("cancelled", 1)


def test_a_forks_child_loads_its_own_engine_and_exits(tiny):
    source = """
import os, signal, sys
from bee_core import Engine

def answer():
    engine = Engine.load(sys.argv[1], backend="cpu", threads=2)
    print(engine.generate("x", max_tokens=5, seed=1).tokens, flush=True)
    return engine

inherited = answer()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
answer()
"""
    parent, child = python(source, tiny()).splitlines()
    assert child == parent


def test_a_path_given_to_the_class_points_to_load():
    with pytest.raises(bee_core.ConfigError, match=r"Engine\.load\('model\.gguf'\)"):
        Engine("model.gguf")
