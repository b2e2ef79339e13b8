"""Run conformance checks that reach every kernel, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck python plugins/backend_cuda/tests/sanitize.py [PATTERN...]

Each buffer gets an allocation of its own here, so that an overrun into a neighbour shows.
"""

import sys

from bee_backend_cuda import memory
from bee_backend_cuda.lowering import tile_kernel

from bee_core.testing.conformance import backend_checks, select

PATTERNS = (
    "models/qwen35moe",
    "delta-rule/2-key-heads-for-6",
    "attention/gated",
    "ops/rows",
    "ops/layer-norm",
    "shapes/F32-33x7",
    "shapes/Q4_0-1031x96",
    "weights/Q6_K",
    "experts/IQ3_XXS",
    "attention/heads-of-80",
    "attention/6-heads-on-1-of-256",
    "recent/sliding-bidirectional",
    "delta-rule/odd-sizes",
    "/q4_1/values-64",
    "turbo4/attention-256",
    "turbo3_tcq/attention-128",
    "weights/PTQ1_0",
    "elementwise/concatenate",
    "ops/hadamard-1024",
    "ops/second-table",
    "ops/convolve",
    "experts/biased-MXFP4",
    "groups/heads-of-512",
    "groups/ring",
    "kvarn4/attention-128",
    "kvarn4/invariance",
    "kvarn4/keys-alone",
    "invariance/prompts-qwen35moe",
)


def allocate_apart(gpu, buffers):
    for buffer in buffers:
        buffer.address = gpu.allocate(buffer.nbytes)
    return gpu.allocate(1)


if __name__ == "__main__":
    memory.allocate = allocate_apart
    tile_kernel.WIDE_FROM = 0  # Otherwise only large matrices reach the wide kernel.
    for check in select(backend_checks("cuda"), *(sys.argv[1:] or PATTERNS)):
        check.run()
        print(check.name, "passed", flush=True)
