"""Run conformance checks that reach every built-in kernel, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 \\
        python plugins/backend_metal/tests/sanitize_on_nvidia.py [PATTERN...]

`--tool racecheck` looks for races in threadgroup memory, and `synccheck` for divergent barriers.
"""

import sys

from metal_emulator import on_nvidia

from bee_core.testing.conformance import backend_checks, select

PATTERNS = {
    "scalar": (
        *("ops/layer-norm", "ops/hadamard-1024", "ops/convolve", "elementwise/add"),
        *("shapes/F32-33x7", "weights/IQ3_XXS", "experts/F16", "delta-rule/heads-of-64"),
        *("elementwise/concatenate", "attention/gated", "groups/heads-of-512"),
        *("/q4_0/values-64", "turbo3/attention-128", "kvarn4/attention-128"),
    ),
    "matrix": ("shapes/F32-33x7", "weights/Q4_K", "weights/IQ3_XXS"),
}

if __name__ == "__main__":
    for matvec, patterns in PATTERNS.items():
        for check in select(backend_checks(on_nvidia(matvec)), *(sys.argv[1:] or patterns)):
            check.run()
            print(check.name, "passed with the", matvec, "kernel", flush=True)
