"""Train the levels of every turbo type, and write bee_kvquant_turbo/codebooks.json.

Rotated keys and values are close to Gaussian, so the training set is seeded Gaussian blocks.
Each round encodes fresh blocks and moves every level to the mean of the values that used it.
"""

import json
from pathlib import Path
from statistics import NormalDist

import attrs
import numpy as np
from bee_kvquant_turbo.codebook import Codebook, block_scales

from bee_core.contracts.arrays import Floats

SEED = 2026
ROUNDS = 100
BLOCKS_PER_ROUND = 400
BLOCK = 128
# Two products of a level and a 7-bit factor, twice over, then fit a 16-bit SIMD lane.
LARGEST_LEVEL = 63
# Name: bits in a symbol, and number of levels.
TYPES = {
    "turbo2": (2, 4),
    "turbo3": (3, 8),
    "turbo4": (4, 16),
    "turbo2_tcq": (2, 8),
    "turbo3_tcq": (3, 16),
}
OUTPUT = Path(__file__).resolve().parent.parent / "bee_kvquant_turbo" / "codebooks.json"


def unit_blocks(random: np.random.Generator, count: int) -> Floats:
    blocks = random.standard_normal((count, BLOCK), np.float32)
    return np.asarray(blocks / np.sqrt(np.square(blocks).mean(axis=1, keepdims=True)), np.float32)


def first_guess(bits: int, count: int) -> Codebook:
    """Quantiles of a wider Gaussian: the best spacing as the number of levels grows."""
    spread = NormalDist(sigma=1.6 if count == 1 << bits else 1.15)
    levels = [spread.inv_cdf((index + 0.5) / count) for index in range(count)]
    return Codebook(bits, np.array(levels, np.float32), deviation=1.0)


def improve(book: Codebook, blocks: Floats) -> Codebook:
    indices = book.indices(*book.choose(blocks))
    chosen = book.levels[indices]
    best_fit = (blocks * chosen).sum(axis=1) / np.square(chosen).sum(axis=1)
    targets = blocks / best_fit[:, None]
    sums = np.bincount(indices.ravel(), targets.ravel(), len(book.levels))
    uses = np.bincount(indices.ravel(), minlength=len(book.levels))
    levels = (sums - sums[::-1]) / (uses + uses[::-1])
    levels /= np.sqrt(np.square(targets).mean())
    return attrs.evolve(book, levels=levels.astype(np.float32))


def to_whole_numbers(book: Codebook) -> Codebook:
    """Stretch the levels by the factor at which rounding moves them least."""
    largest = np.linspace(0.75 * LARGEST_LEVEL, LARGEST_LEVEL, 400)
    factors = largest[:, None] / book.levels[-1]
    moves = np.round(book.levels * factors) / factors - book.levels
    factor = factors[(np.square(moves) @ np.exp(-np.square(book.levels) / 2)).argmin(), 0]
    levels = np.round(book.levels * factor).astype(np.float32)
    return Codebook(book.bits, levels, round(float(factor), 2))


def squared_error(book: Codebook, blocks: Floats) -> float:
    chosen = book.levels[book.indices(*book.choose(blocks))]
    return float(np.square(blocks - chosen * block_scales(blocks, chosen)[:, None]).mean())


def train(bits: int, count: int) -> Codebook:
    random = np.random.default_rng(SEED)
    book = first_guess(bits, count)
    for _ in range(ROUNDS):
        book = improve(book, unit_blocks(random, BLOCKS_PER_ROUND))
    return to_whole_numbers(book)


def main() -> None:
    held_out = unit_blocks(np.random.default_rng(SEED + 1), 1000)
    lines = []
    for name, (bits, count) in TYPES.items():
        book = train(bits, count)
        print(f"{name}: squared error {squared_error(book, held_out):.4f}")
        levels = book.levels.astype(int).tolist()
        entry = {"bits": bits, "deviation": book.deviation, "levels": levels}
        lines.append(f'  "{name}": {json.dumps(entry)}')
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
