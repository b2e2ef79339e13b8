"""How much sooner a long conversation goes on after a restart, with `--cache-disk`.

    python benchmarks/prompt_restore.py model.gguf

The files are still in the system's page cache when they are read, as after a quick restart.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from bee_core import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--cache-type", default="f16")
    parser.add_argument("--threads", type=int, default=-1)
    arguments = parser.parse_args()
    prompt = np.random.default_rng(0).integers(300, 10_000, arguments.tokens).tolist()
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BEE_CACHE"] = folder
        for name in ("Prefilled", "Restored"):
            with Engine.load(
                arguments.model,
                ctx_size=arguments.tokens + 256,
                cache_type_k=arguments.cache_type,
                cache_type_v=arguments.cache_type,
                threads=arguments.threads,
                cache_disk=1 << 16,
            ) as engine:
                engine.generate([300], max_tokens=2)  # Fault the weights in.
                began = time.perf_counter()
                stream = engine.stream(prompt, max_tokens=16, seed=1)
                next(stream)
                runs.append((time.perf_counter() - began, stream.result.tokens))
                cached = stream.result.timings["cache_n"]
            print(f"{name}: first token after {runs[-1][0]:.3f} s, with {cached} tokens cached")
        nbytes = sum(path.stat().st_size for path in Path(folder, "prompts").iterdir())
    (cold, expected), (warm, tokens) = runs
    print(f"{cold / warm:.0f}x; {nbytes >> 20} MiB on disk; same text: {tokens == expected}")


if __name__ == "__main__":
    main()
