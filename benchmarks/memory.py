"""Peak resident memory at full context against the plan, and its drift over many chat turns.

    python benchmarks/memory.py MODEL.gguf --ctx-size 4096 --cache-type turbo3 --turns 200
    python benchmarks/memory.py MODEL.gguf --ctx-size 16384 --card-gib 8 --moe-cache-mib auto

With --card-gib, the model is placed as for a card of that size, and nothing else may use the card.
Run it once for each model: a process's peak cannot be reset.
"""

from __future__ import annotations

import argparse
import resource
import sys
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from server_process import sampled

from bee_core import Engine

MIB = 1 << 20
REPLY_TOKENS = 16


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def fill_context(engine: Engine) -> None:
    length = engine.context_size - REPLY_TOKENS
    prompt = np.random.default_rng(0).integers(0, len(engine.vocabulary), length).tolist()
    engine.generate(prompt, ignore_eos=True, seed=0)


def chat(engine: Engine, turns: int) -> list[int]:
    """Resident bytes after each turn of a chat that starts over whenever it fills the context."""
    resident = []
    messages: list[dict[str, str]] = []
    for turn in range(turns):
        question = {"role": "user", "content": f"Tell me a fact about the number {turn}."}
        if len(engine.prepare([*messages, question])) + REPLY_TOKENS > engine.context_size:
            messages.clear()
        reply = engine.generate([*messages, question], max_tokens=4, seed=turn)
        messages += [question, {"role": "assistant", "content": reply.text}]
        resident.append(psutil.Process().memory_info().rss)
    return resident


def on_a_card(model: Path, gib: int, **options: Any) -> None:
    from bee_backend_cuda import CUDA
    from cupy.cuda import runtime

    def used() -> float:
        free, total = runtime.memGetInfo()
        return float(total - free)

    limit, driver = CUDA.usable_bytes(gib << 30), used()
    with (
        sampled(used, 0.01) as samples,
        Engine.load(
            model, backend="cuda", max_device_memory=f"{limit // MIB}M", **options
        ) as engine,
    ):
        fill_context(engine)
        planned = engine.plan.total
        placed = {name: engine.settings[name] for name in ("n_cpu_moe", "moe_cache_mib")}
    print(f"{placed}; the driver takes {driver / MIB:.0f} MiB")
    print(f"card: peak {(max(samples) - driver) / MIB:.0f} MiB, plan {planned.device / MIB:.0f}")
    print(f"host: peak {peak_bytes() / MIB:.0f} MiB, plan {planned.host / MIB:.0f}")


def on_the_cpu(model: Path, turns: int, **options: Any) -> None:
    with Engine.load(model, backend="cpu", **options) as engine:
        fill_context(engine)
        resident = chat(engine, turns)
        plan, peak = engine.plan, peak_bytes()
    planned = plan.total.total
    beyond = peak - model.stat().st_size - plan.kv_cache.total - plan.recurrent_state.total
    print(f"peak {peak / MIB:.0f} MiB, plan {planned / MIB:.0f} MiB ({peak / planned:.3f})")
    print(f"beyond the file and the cache: {beyond / 1e6:.0f} MB")
    if resident:
        quarters = [f"{resident[turns * n // 4 - 1] / MIB:.1f}" for n in range(1, 5)]
        print(f"resident MiB after each quarter of {turns} turns: {', '.join(quarters)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ctx-size", type=int, default=2048)
    parser.add_argument("--cache-type", default="f16")
    parser.add_argument("--cache-ram", type=int, default=0)
    parser.add_argument("--spec-type")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--turns", type=int, default=0)
    parser.add_argument("--card-gib", type=int)
    parser.add_argument("--moe-cache-mib")
    options = vars(parser.parse_args())
    model, cache, turns = (options.pop(name) for name in ("model", "cache_type", "turns"))
    options |= {"cache_type_k": cache, "cache_type_v": cache}
    if gib := options.pop("card_gib"):
        on_a_card(model, gib, **options)
    else:
        on_the_cpu(model, turns, **options)


if __name__ == "__main__":
    main()
