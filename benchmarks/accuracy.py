"""Compare Bee's answers with transformers', and its quantisation loss with llama.cpp's.

    accuracy.py --peer-python PEER/bin/python -f wikitext2-test.txt Q8_0.gguf Q4_K_M.gguf

The peer's environment needs torch and transformers, and llama-cpp-python if GGUF files are given.
Those are quantisations of the repository's model, and both engines read the same ones. Each
engine's divergence is taken from its own F16 logits, over the second half of the tokens. Exits
with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bee_core import Engine
from bee_core.files import read_text
from bee_core.loading.hub import fetch_checkpoint, fetch_model

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Übersetze ins Englische: „Die Bienen fliegen“ 🐝",
    "List five uses for a paper clip.",
)
REPLY_TOKENS = 64
MAX_DIVERGENCE_RATIO = 1.1


class Agreement(NamedTuple):
    divergence: np.ndarray  # KL, for each token.
    difference: float  # The largest, between logits.
    top1: float

    def __str__(self) -> str:
        return (
            f"mean KL {self.divergence.mean():.2e}, top-1 {self.top1:.2%}, "
            f"largest logit difference {self.difference:.3f}"
        )


def agreement(reference: np.ndarray, logits: np.ndarray) -> Agreement:
    def log_softmax(row: np.ndarray) -> np.ndarray:
        shifted = row.astype(np.float64) - row.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    divergence, difference = [], 0.0
    for expected, found in zip(reference, logits, strict=True):
        wanted = log_softmax(expected)
        divergence.append((np.exp(wanted) * (wanted - log_softmax(found))).sum())
        difference = max(difference, float(np.abs(expected - found).max()))
    top1 = float((reference.argmax(1) == logits.argmax(1)).mean())
    return Agreement(np.array(divergence), difference, top1)


def run_peers(args: argparse.Namespace, folder: Path, tokens: list[int], files: list[Path]) -> None:
    job = {
        "checkpoint": str(fetch_checkpoint(args.repo)),
        "files": list(map(str, files)),
        "tokens": tokens,
        "prompts": PROMPTS[: args.prompts],
        "reply_tokens": REPLY_TOKENS,
        "threads": args.threads,
    }
    (folder / "job.json").write_text(json.dumps(job))
    script = Path(__file__).with_name("accuracy_peers.py")
    subprocess.run([args.peer_python, script, folder], check=True)


def compare(args: argparse.Namespace, folder: Path) -> bool:
    options = {"ctx_size": args.tokens, "threads": args.threads, "backend": args.backend}
    exact = fetch_model(f"{args.repo}:F16")
    with Engine.load(exact, **options) as engine:
        tokens = engine.tokenize(read_text(args.file))[: args.tokens]
        ours = engine.logits(tokens)
        greedy = {"temperature": 0, "max_tokens": REPLY_TOKENS}
        replies = [
            engine.generate([{"role": "user", "content": p}], **greedy).text
            for p in PROMPTS[: args.prompts]
        ]
    if not (folder / "replies.json").exists():
        run_peers(args, folder, tokens, [exact, *args.quantised] if args.quantised else [])

    def saved(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

    expected = json.loads((folder / "replies.json").read_text())
    same = sum(reply == wanted for reply, wanted in zip(replies, expected, strict=True))
    to_transformers = agreement(saved("transformers"), ours)
    print(f"Greedy replies equal to transformers': {same} of {len(replies)}")
    print(f"F16 against transformers, {len(tokens)} tokens\n  Bee        {to_transformers}")
    if args.quantised:
        print(f"  llama.cpp  {agreement(saved('transformers'), saved(exact.name))}")
    passed = same == len(replies) and to_transformers.divergence.mean() < args.max_divergence

    half = len(tokens) // 2
    for file in args.quantised:
        with Engine.load(file, **options) as engine:
            bee = agreement(ours[half:], engine.logits(tokens)[half:])
        peer = agreement(saved(exact.name)[half:], saved(file.name)[half:])
        ratio = bee.divergence.mean() / peer.divergence.mean()
        print(f"{file.name} against F16: {ratio:.2f}x\n  Bee        {bee}\n  llama.cpp  {peer}")
        passed = passed and ratio <= MAX_DIVERGENCE_RATIO
    return bool(passed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("quantised", nargs="*", type=Path)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the peers' logits for reruns"
    )
    parser.add_argument("-f", "--file", required=True, help="the text to score")
    parser.add_argument("-c", "--tokens", type=int, default=2048)
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="greedy replies to run")
    parser.add_argument(
        "--max-divergence", type=float, default=1e-5, help="the target for F16's mean divergence"
    )
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        return 0 if compare(args, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
