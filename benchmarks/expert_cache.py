"""Decoding with experts in host memory, at several hit rates of the card's expert cache.

    python benchmarks/synth_gguf.py qwen3.6-35b-a3b 35b.gguf
    python benchmarks/expert_cache.py 35b.gguf --n-cpu-moe 30 --threads 8

The routing is synthetic: random weights favour other experts than trained ones do. So the cache is
held as it starts, and is given the share of the experts that is to be its hit rate.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

from bee_core import Engine
from bee_core.loading.gguf_file import open_gguf
from bee_core.planning import expert_cache

SHARES = 0, 0.5, 0.7, 0.9
TOKENS = 96


def host_mib(model: Path, layers: int) -> float:
    prefixes = tuple(f"blk.{layer}." for layer in range(layers))
    weights = open_gguf(model).weights.values()
    return (
        sum(w.nbytes for w in weights if w.name.startswith(prefixes) and len(w.shape) == 3) / 2**20
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--n-cpu-moe", type=int, required=True)
    parser.add_argument("--threads", type=int, default=8)
    args = parser.parse_args()
    expert_cache.LEAD_USES = math.inf
    placement = {"backend": "cuda", "n_cpu_moe": args.n_cpu_moe, "threads": args.threads}
    prompt = np.random.default_rng(0).integers(300, 30_000, 8).tolist()
    print("| Cache, MiB | Hit rate | Tokens/s |\n|--:|--:|--:|")
    for share in SHARES:
        mib = round(share * host_mib(args.model, args.n_cpu_moe))
        with Engine.load(args.model, ctx_size=1024, moe_cache_mib=mib, **placement) as engine:
            engine.generate(prompt, max_tokens=4)
            began = time.perf_counter()
            engine.generate(prompt[:1], max_tokens=TOKENS, ignore_eos=True, seed=0)
            rate = TOKENS / (time.perf_counter() - began)
            cache = getattr(engine._scheduler().target.runner, "expert_cache", None)
        hits = cache.hits / cache.lookups if cache else 0
        print(f"| {mib:,} | {hits:.0%} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
