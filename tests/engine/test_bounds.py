"""What must not grow: memory over a long chat, and scratch with the context."""

import gc
import logging
import sys
import tracemalloc

import pytest

LOSSY = {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}


@pytest.mark.parametrize("architecture", [pytest.param("qwen3", marks=pytest.mark.slow), "qwen35"])
def test_two_hundred_turns_leave_nothing_behind(load, tiny, architecture):
    path = tiny(architecture, layers=2, width=64, heads=2, delta_dim=32)
    engine = load(path, spec_draft_model=path, ctx_checkpoints=4, ctx_size=512, **LOSSY)

    def held_after_chats(first, last):
        for chat in range(first, last):
            messages = []
            for turn in range(10):
                messages.append({"role": "user", "content": f"Chat {chat:02}, turn {turn}"})
                engine.generate(messages, max_tokens=3)
                messages.append({"role": "assistant", "content": "Yes."})
        # CPython keeps thousands of the attribute names that NumPy makes afresh for each look-up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], engine.usage()

    held_after_chats(0, 2)
    tracemalloc.start()  # It counts NumPy's arrays too.
    try:
        (early, early_usage), (late, late_usage) = held_after_chats(2, 5), held_after_chats(5, 20)
    finally:
        tracemalloc.stop()
    assert late_usage == early_usage
    assert late - early < 150 * 200  # Less than a prompt's tokens for each of 150 turns.


def test_a_compressed_cache_is_never_expanded_whole(load, tiny):
    path = tiny(context=65536)
    short, long = (load(path, ctx_size=size, **LOSSY).plan for size in (4096, 65536))
    one_layers_keys_as_halves = (65536 - 4096) * 2 * 64 * 2
    assert long.scratch.total - short.scratch.total < one_layers_keys_as_halves


def test_the_plan_counts_a_drafter_recurrent_state_and_checkpoints(load, tiny):
    plain, hybrid = load("qwen3", ctx_checkpoints=0).plan, load("qwen35", parallel=3).plan
    assert plain.drafter.total == plain.recurrent_state.total == plain.checkpoints.total == 0
    states = 3 * 2 * 4 * 128 * 128 * 4  # Slots, recurrent layers, heads, a matrix of floats.
    assert hybrid.recurrent_state.total == pytest.approx(states, rel=0.1)
    assert hybrid.checkpoints.total > states
    assert load("qwen3", spec_draft_model=tiny()).plan.drafter.total > tiny().stat().st_size


def test_start_up_names_the_device_its_kernels_and_the_cache(load, caplog):
    with caplog.at_level(logging.INFO, "bee"):
        engine = load(cpu_isa="portable", **LOSSY)
    assert "portable" in engine.device.lower()
    assert engine.device in caplog.text
    assert "q4_0/q4_0" in caplog.text
