"""What a cycle of drafting, verifying and committing costs in plain steps, at a given depth.

    python benchmarks/draft_cost.py qwen3-8b.gguf --drafter qwen3-8b-dflash.gguf
    python benchmarks/draft_cost.py qwen3.6-27b-mtp.gguf --spec-type mtp --drafts 3

On random weights nothing is accepted, so this gives a cost and not a speed-up. On CUDA it also
gives the card's memory in use.
"""

import argparse
import statistics
from typing import Any

import numpy as np

from bee_core import Engine

COMMON_TOKENS = 30_000  # Real text is mostly of these, and a drafter's short list counts on it.


def card_memory() -> str:
    from cupy.cuda import runtime

    free, total = runtime.memGetInfo()
    return f", {(total - free) / 2**30:.2f} GiB in use on the card"


def step_milliseconds(args: argparse.Namespace, **drafting: Any) -> float:
    cache: dict[str, Any] = {"cache_type_k": args.keys, "cache_type_v": args.values}
    prompt = np.random.default_rng(0).integers(300, COMMON_TOKENS, args.depth).tolist()
    with Engine.load(
        args.model, backend=args.backend, ctx_size=args.ctx_size, **cache, **drafting
    ) as engine:
        runs = [
            engine.generate(prompt, max_tokens=args.tokens, temperature=0).timings for _ in range(5)
        ]
        memory = card_memory() if args.backend == "cuda" else ""
    print(
        f"prefill {runs[0]['prompt_per_second']:.0f} tokens/s, {runs[-1].get('draft_n', 0)} drafts "
        f"in {runs[-1]['verify_steps']} steps{memory}"
    )
    return float(statistics.median(run["predicted_ms"] / run["verify_steps"] for run in runs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--drafter")
    parser.add_argument("--spec-type", default="dflash")
    parser.add_argument("--drafts", type=int, default=15, help="in each cycle")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--tokens", type=int, default=64, help="in each of five replies")
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--ctx-size", type=int, default=4096)
    parser.add_argument("--keys", default="f16")
    parser.add_argument("--values", default="f16")
    parser.add_argument("--cycle-only", action="store_true", help="skip the plain steps")
    args = parser.parse_args()
    cycle = step_milliseconds(
        args,
        spec_type=args.spec_type,
        spec_draft_model=args.drafter,
        spec_draft_n_max=args.drafts,
        spec_dm_adaptive=False,
    )
    print(f"cycle {cycle:.2f} ms")
    if not args.cycle_only:
        plain = step_milliseconds(args)
        print(f"plain step {plain:.2f} ms: a cycle costs {cycle / plain:.2f} of them")


if __name__ == "__main__":
    main()
