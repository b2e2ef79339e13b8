"""What a DFlash cycle costs in plain steps, and the card's memory in use at a given depth.

    python benchmarks/cuda_dflash.py qwen3-8b.gguf qwen3-8b-dflash.gguf
    python benchmarks/cuda_dflash.py 27b.gguf 27b-dflash.gguf --depth 199800 --ctx-size 200000 \\
        --keys turbo4 --values turbo3_tcq

Every cycle drafts 15 tokens, verifies them and commits. On random weights nothing is accepted,
so this gives a cost and not a speed-up.
"""

import argparse
import statistics
from typing import Any

import numpy as np
from cupy.cuda import runtime

from bee_core import Engine

STEPS = 64


def step_milliseconds(model: str, depth: int, **options: Any) -> float:
    with Engine.load(model, backend="cuda", **options) as engine:
        prompt = np.random.default_rng(0).integers(300, 100_000, depth).tolist()
        runs = [engine.generate(prompt, max_tokens=STEPS, temperature=0).timings for _ in range(5)]
        free, total = runtime.memGetInfo()
    print(
        f"prefill {runs[0]['prompt_per_second']:.0f} tokens/s, {runs[-1].get('draft_n', 0)} drafts "
        f"in {runs[-1]['verify_steps']} steps, {(total - free) / 2**30:.2f} GiB in use on the card"
    )
    return float(statistics.median(run["predicted_ms"] / run["verify_steps"] for run in runs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--ctx-size", type=int, default=4096)
    parser.add_argument("--keys", default="f16")
    parser.add_argument("--values", default="f16")
    parser.add_argument("--cycle-only", action="store_true", help="skip the plain steps")
    args = parser.parse_args()
    options = {"ctx_size": args.ctx_size, "cache_type_k": args.keys, "cache_type_v": args.values}
    cycle = step_milliseconds(
        args.model,
        args.depth,
        spec_type="dflash",
        spec_draft_model=args.drafter,
        spec_draft_n_max=15,
        spec_dm_adaptive=False,
        **options,
    )
    print(f"cycle {cycle:.2f} ms")
    if not args.cycle_only:
        plain = step_milliseconds(args.model, args.depth, **options)
        print(f"plain step {plain:.2f} ms: a cycle costs {cycle / plain:.2f} of them")


if __name__ == "__main__":
    main()
