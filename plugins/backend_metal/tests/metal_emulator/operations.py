"""Counting the operations in a kernel's main loop, as clang compiles it for an NVIDIA card.

PTX has about one instruction for each scalar operation of the source, whatever the GPU.
"""

import re

from . import compiler

# Moves are the register allocator's. Shuffles stand in for a matrix multiplication's wiring,
# which leaves its 16 multiply-adds for each lane.
FREE = ("mov.", "shfl.")


def to_stage_a_value(attention):
    """A turn of the loop stages eight."""
    return in_main_loop(attention + (compiler.HERE / "staging.metal").read_text(), "stage_keys") / 8


def in_main_loop(text, kernel):
    ptx = compiler.ptx(text).read_text()
    body = re.search(rf"\.entry {kernel}\(.*?^\}}", ptx, re.S | re.M)[0]
    assert "call.uni" not in body, "a function was not inlined, and would go uncounted"
    _, *parts = re.split(r"^(\S*LBB\w+):", body, flags=re.M)
    names, sizes, targets = parts[::2], {}, {}
    for name, following, block in zip(names, [*names[1:], None], parts[1::2], strict=True):
        instructions = re.findall(r"^\t((?:@\S+ )?[a-z].*);", block, re.M)
        sizes[name] = sum(not each.startswith(FREE) for each in instructions)
        targets[name] = set(re.findall(r"bra\S*\s+(\S+);", block))
        if following and not (instructions and instructions[-1].startswith(("bra", "ret"))):
            targets[name].add(following)
    for through in names:  # Now each block's targets become all that it can reach.
        for name in names:
            if through in targets[name]:
                targets[name] |= targets[through]
    loops = ([other for other in targets[name] if name in targets[other]] for name in names)
    return max(sum(sizes[name] for name in loop) for loop in loops)
