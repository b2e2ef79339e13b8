"""Time to the first token with an image, and the greedy answer, beside transformers in float32.

    python benchmarks/vision.py --peer-python VENV/bin/python

The peer's environment needs torch, transformers and pillow. Both sides start from the file's
bytes with the model loaded, after a warm-up on text. Exits 1 if Bee is slower or answers otherwise.
"""

from __future__ import annotations

import argparse
import io
import json
import subprocess
import sys
import time
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the picture in detail."
WARM_UP = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
REPLY_TOKENS = 24


def conversation(options: argparse.Namespace) -> list[dict[str, Any]]:
    width, height = options.size
    # A slanted gradient: Bee would encode equal tiles only once.
    shade = Image.linear_gradient("L").rotate(30).crop((64, 64, 192, 192))
    image = ImageOps.colorize(shade.resize((width, height)), "yellow", "gold")
    font = ImageFont.load_default(min(width // 5, height // 2))
    ImageDraw.Draw(image).text((width / 2, height / 2), "HONEY", "black", font, anchor="mm")
    file = io.BytesIO()
    image.save(file, "PNG")
    parts = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def run_bee(options: argparse.Namespace) -> dict[str, Any]:
    from bee_core import Engine

    messages, threads = conversation(options), options.threads
    with Engine.load(hf_repo=f"{REPOSITORY}:F16", backend="cpu", threads=threads) as engine:
        engine.generate(WARM_UP, max_tokens=2)
        began = time.perf_counter()
        prompt = engine.prepare(messages)
        engine.generate(prompt, max_tokens=1)
        seconds = time.perf_counter() - began
        reply = engine.generate(prompt, max_tokens=REPLY_TOKENS, temperature=0)
        image_token = engine.tokenize("<image>")[0]
    tokens = [image_token if token < 0 else token for token in prompt.tokens.tolist()]
    return {"seconds": seconds, "prompt": tokens, "text": reply.text}


def run_transformers(options: argparse.Namespace) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(options.threads)
    processor = AutoProcessor.from_pretrained(REPOSITORY)
    model = AutoModelForImageTextToText.from_pretrained(REPOSITORY, dtype=torch.float32)
    model.generate(**processor(text="Hello", return_tensors="pt"), max_new_tokens=2)
    messages, arrivals = conversation(options), []

    def note_time(tokens: Any, scores: Any) -> Any:
        arrivals.append(time.perf_counter())
        return scores

    began = time.perf_counter()
    image = Image.open(io.BytesIO(messages[0]["content"][0]["image"]))
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    [tokens] = model.generate(
        **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, logits_processor=[note_time]
    )
    prompt = inputs["input_ids"][0].tolist()
    reply = processor.decode(tokens[len(prompt) :], skip_special_tokens=True)
    return {"seconds": arrivals[0] - began, "prompt": prompt, "text": reply}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar=("W", "H"))
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(run_transformers(options)))
        return 0

    bee = run_bee(options)
    command = [options.peer_python, __file__, "--as-peer", *sys.argv[1:]]
    peer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for name, result in (("Bee F16", bee), ("transformers F32", peer)):
        rows, seconds = len(result["prompt"]), result["seconds"]
        print(f"{name:17} {rows} rows, first token after {seconds:.2f} s: {result['text']!r}")
    agree = all(bee[part] == peer[part] for part in ("prompt", "text"))
    speed = peer["seconds"] / bee["seconds"]
    print(
        f"Bee is {speed:.2f} times as fast. Prompts and answers {'agree' if agree else 'DIFFER'}."
    )
    return 0 if agree and speed >= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
