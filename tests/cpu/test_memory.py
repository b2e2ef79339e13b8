"""The footprint that `size` predicts, and the memory that a program then takes."""

import contextlib
import os
import sys

import attrs
import numpy as np
import psutil
import pytest

from bee_core.loading.gguf_file import open_gguf
from bee_core.planning import host_memory
from bee_core.testing.conformance.graphs import attention_graphs
from bee_core.testing.driver import Driver, drive, installed, make_program
from bee_core.testing.tiny_models import describe, write_tiny_model

MIB = 2**20


def size(backend, *programs):
    return backend.size(programs, installed().settings(threads=2))


def test_a_tied_head_and_a_second_program_share_one_copy(backend, tiny):
    file = open_gguf(tiny("llama", tied=True, vocabulary=4000, weight_type="Q8_0"))
    program = make_program(backend, describe(file).graph)
    first, second = size(backend, program, program)
    stored = sum(weight.nbytes for weight in file.weights.values())
    assert first.weights.host == pytest.approx(stored, rel=0.01)
    assert second.weights.host < 0.01 * stored
    assert first.pageable == 0


@pytest.mark.parametrize("mapped", [True, False])
def test_mapped_experts_and_an_untied_table_are_pageable(backend, tiny, mapped):
    file = open_gguf(tiny("qwen3moe", weight_type="Q8_0"), mmap=mapped)
    in_place = [w for name, w in file.weights.items() if "_exps" in name or "token_embd" in name]
    [footprint] = size(backend, make_program(backend, describe(file).graph))
    assert footprint.pageable == mapped * sum(weight.nbytes for weight in in_place)


def test_experts_give_the_same_bits_packed_resident_or_streamed(backend, tiny, monkeypatch):
    def logits(**settings):
        graph = describe(open_gguf(tiny("qwen3moe", weight_type="Q8_0"))).graph
        with drive(backend, graph, settings=installed().settings(threads=2, **settings)) as driver:
            return np.vstack([driver.prefill(range(20)), driver.decode([3, 4])])

    packed, resident = logits(), logits(repack=False)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0)
    assert np.array_equal(resident, packed)
    assert np.array_equal(logits(), packed)


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux to drop the file's pages")
def test_experts_that_the_system_evicts_come_back_the_same(backend, tmp_path, monkeypatch):
    path = write_tiny_model(tmp_path / "moe.gguf", "qwen3moe", weight_type="Q8_0", hidden=3072)
    file = open_gguf(path)
    experts = [weight for name, weight in file.weights.items() if "_exps" in name]

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))

    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0)
    with drive(backend, describe(file).graph) as driver:
        first, before = driver.prefill(range(40)), resident()
        driver.reset()
        rows = []
        for token in range(40):
            for weight in experts:
                weight.evict()
            with path.open("rb") as stored:
                os.posix_fadvise(stored.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert resident() < before / 4
            rows.append(driver.decode([token]))
    assert np.array_equal(np.vstack(rows), first)


def test_the_window_is_three_blocks_whatever_the_prefill(backend):
    graphs = attention_graphs(32, 8, 128, layers=36)  # As Qwen3-8B.
    program = make_program(backend, graphs, context=32768, prefill_rows=2048, draft_rows=128)
    [footprint] = size(backend, attrs.evolve(program, cache=attrs.evolve(program.cache, pages=0)))
    assert footprint.kv_cache.host == (384 + 4) * 36 * 8 * 128 * 2 * 2


def test_a_tower_keeps_one_layer_of_keys(backend):
    towers = (attention_graphs(layers=layers, causal=False) for layers in (1, 27))
    shallow, deep = size(backend, *(make_program(backend, each, recent=0) for each in towers))
    assert deep.kv_cache == shallow.kv_cache


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count mapped files otherwise")
@pytest.mark.parametrize("mapped", [True, False])
def test_memory_follows_the_footprint_and_comes_back(backend, tiny, mapped):
    shape = {"layers": 4, "width": 1024, "hidden": 2048, "heads": 8, "kv_heads": 8, "head_dim": 128}
    model = describe(open_gguf(tiny("qwen3", weight_type="Q4_0", tied=True, **shape), mmap=mapped))
    program = make_program(backend, model.graph, context=640, prefill_rows=128)
    program = attrs.evolve(program, cache=attrs.evolve(program.cache, pages=5))
    [footprint] = size(backend, program)
    resident = psutil.Process().memory_info
    before = resident().rss
    with contextlib.closing(backend.open(installed().settings(threads=2))) as device:
        driver = Driver(device.load(program), program)
        loaded = resident().rss - before
        driver.prefill(np.arange(640) % 256)
        full = resident().rss - before
    assert loaded == pytest.approx(footprint.weights.host, abs=2 * MIB)  # No cache, no file.
    assert full == pytest.approx(footprint.total.host, rel=0.1)
    assert resident().rss - before < 3 * MIB
