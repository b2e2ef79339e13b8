"""How many threads there are, and how they behave when idle, interrupted and closed."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from bee_core.builtin import cpu
from bee_core.builtin.cpu.processor import Processor, physical_cores
from bee_core.contracts import ops
from bee_core.models.builder import GraphBuilder
from bee_core.planning.cgroups import quota_cores
from bee_core.testing.conformance.subject import blank
from bee_core.testing.driver import Feed, installed
from bee_core.testing.tiny_models import tiny_model


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def test_two_threads_of_one_core_count_once(tmp_path):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    write(tmp_path, {f"cpu{n}/topology/thread_siblings_list": s for n, s in siblings.items()})
    counts = [physical_cores(allowed, tmp_path) for allowed in ({0, 1, 2, 3}, {0, 2}, {7, 8, 9})]
    assert counts == [2, 1, 3]


def test_quotas_of_a_group_and_its_parents(tmp_path):
    files = {
        "two": "0::/outer/inner",
        "outer/inner/cpu.max": "max 100000",
        "outer/cpu.max": "250000 100000",
        "cpu.max": "50000 100000",
        "one": "3:cpuset:/job\n2:cpu,cpuacct:/job",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    write(tmp_path, files)
    assert quota_cores(tmp_path, tmp_path / "two") == [2, 1]
    assert quota_cores(tmp_path, tmp_path / "one") == [3]
    assert quota_cores(tmp_path, tmp_path / "absent") == []


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_affinity_bounds_the_default_but_not_a_stated_count():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        chosen = Processor.choose(installed().settings(threads_batch=5))
    finally:
        os.sched_setaffinity(0, allowed)
    assert (chosen.decode_threads, chosen.prefill_threads) == (1, 5)


def test_workers_sleep_when_idle_and_end_with_the_device(on_cpu):
    def threads():
        return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}

    graph = tiny_model("llama").graph
    before = threads()
    with on_cpu(graph, threads=4) as driver:
        driver.prefill(range(200))
        time.sleep(0.05)
        busy = threads()
        time.sleep(0.3)
        workers = busy.keys() - before.keys()
        assert len(workers) == 3
        assert sum(threads()[worker] - busy[worker] for worker in workers) < 0.03
    time.sleep(0.01)  # A joined thread leaves the system's list a moment later.
    assert workers.isdisjoint(threads())


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])
def test_a_signal_abandons_prefill_and_the_runner_goes_on(on_cpu, architecture):
    model, reached = tiny_model(architecture, layers=6, width=256), []
    note = ops.Custom(
        name="note",
        inputs=(model.graph.result,),
        reference=lambda logits: reached.append(len(logits)) or logits,
        out=ops.Value(model.vocabulary_size),
    )
    graph = ops.Graph((*model.graph.ops, note), note.out)
    with on_cpu(graph, threads=2, context=8192, prefill_rows=8192) as driver:
        wanted = driver.prefill(range(9))
        batch = driver.batch(Feed([5] * 8000), role="prefill")
        before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)
            with pytest.raises(KeyboardInterrupt):
                driver.runner.forward(batch)
        finally:
            signal.signal(signal.SIGVTALRM, before)
        assert reached == [9]
        driver.reset()
        assert np.array_equal(driver.prefill(range(9)), wanted)


def test_a_closed_runner_refuses_work_but_its_output_stays_readable(on_cpu):
    graph = GraphBuilder()
    with on_cpu(graph.finish(graph.input("x", 3))) as driver:
        output = driver.forward(blank(2), inputs={"x": np.ones((2, 3))})
    assert output.result.numpy().sum() == 6
    with pytest.raises(RuntimeError, match="closed"):
        driver.forward(blank(2), inputs={"x": np.ones((2, 3))})


@pytest.mark.slow
def test_the_pool_has_no_races(tmp_path):
    native, program = Path(cpu.__file__).parent / "native", tmp_path / "stress"
    sources = [Path(__file__).with_name("stress_pool.c"), native / "runtime" / "pool.c"]
    command = ["cc", "-O1", "-g", "-pthread", "-fsanitize=thread", f"-I{native}", "-o", program]
    built = subprocess.run([*command, *sources], capture_output=True, text=True)
    if "tsan" in built.stderr:
        pytest.skip("the compiler lacks ThreadSanitizer")
    assert built.returncode == 0, built.stderr
    done = subprocess.run([program], capture_output=True, text=True)
    if "unexpected memory mapping" in done.stderr:
        pytest.skip("this ThreadSanitizer cannot run with the kernel's address randomisation")
    assert done.returncode == 0, done.stderr
    right, total, by_workers = map(int, done.stdout.split())
    assert right == total
    assert by_workers > 0
