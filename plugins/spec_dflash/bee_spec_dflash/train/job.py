"""One run of the command: make data, train, write the file and report."""

from __future__ import annotations

import gc
import json
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bee_core import BeeError, ConfigError, progress
from bee_core.contracts.model import Model
from bee_core.contracts.options import Settings
from bee_core.files import expanded, read_prompts
from bee_core.loading.convert import check_output
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.hub import fetch_model
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry
from bee_core.text.chat_template import ChatTemplate
from bee_core.text.tokenizer import Tokenizer

from ..dialects import ARCHITECTURE
from . import blueprint
from .conversations import Author, Conversation
from .fitting import SAVE_SECONDS, Fitting
from .network import Network, check_trainable
from .sampler import Sampler, rows_that_fit
from .sheets import Sheet, anchors_per_line, sheets, shuffled_sheets
from .student import Student
from .workspace import Workspace

DATA_SHARE = 0.3  # Of the time budget.
TRAINING_SHARE = 0.62  # The rest is for loading, compiling, saving and judging.
MOST_JUDGED = 1000  # Held-out answers.

log = get_logger("dflash")


def run(settings: Settings) -> int:
    try:
        report = train(settings)
    except torch.OutOfMemoryError:
        raise BeeError(
            "The GPU ran out of memory. Run the command again with a smaller --batch-size."
        ) from None
    if settings["json"]:
        print(json.dumps(report))
        return 0
    accepted = report["tokens_per_step"]
    print(f"Wrote {report['output']} ({report['bytes'] / 1e6:.1f} MB).")
    print(f"Trained for {report['steps']} steps on {report['conversations']} conversations.")
    if accepted is None:
        print("There were too few conversations to hold any out.")
    else:
        print(f"On {report['held_out']} held-out answers: {accepted:.2f} tokens per verify step.")
    print(f"A larger --minutes trains on from {report['workspace']}; otherwise delete that folder.")
    return 0


def train(settings: Settings) -> dict[str, Any]:
    target = _target(settings)
    output = _output(settings)
    prompts = [prompt.text for path in settings["prompts"] for prompt in read_prompts(path)]
    network = Network(_device(settings["device"]))
    vocabulary = Tokenizer(target.file)
    template = ChatTemplate.from_file(target.file, vocabulary)
    author = Author(vocabulary, template, prompts, min(settings["length"], target.trained_context))
    workspace = Workspace(output, _recipe(target, settings))

    _make_data(target, network, author, workspace, settings)
    torch.compiler.reset()  # A function may be compiled for only so many shapes.
    _free_device()  # The sampler's cache has taken most of it.
    distinct = {each.tokens.tobytes(): each for each in workspace.conversations()[0]}.values()
    lessons = [each for each in distinct if not each.held_out]
    judged = [each for each in distinct if each.held_out and each.greedy][:MOST_JUDGED]
    if not lessons:
        raise ConfigError("The time ran out before the target gave an answer. Raise --minutes.")

    earlier = workspace.load("drafter")
    if earlier:
        ids = None if earlier["token_ids"] is None else earlier["token_ids"].numpy()
    else:
        answers = np.concatenate([each.tokens[each.answer :] for each in lessons])
        ids = blueprint.choose_vocabulary(target, answers)
    seed = settings["seed"]
    file = blueprint.blank(target, settings["layers"], settings["block_size"], ids, seed)
    student = Student(file, target, network)
    shape = settings["batch_size"] or _batch_size(student, target, author.length), author.length
    fitting = Fitting(student, target.width, earlier)
    rng = np.random.default_rng([seed, fitting.steps])
    shuffled = shuffled_sheets(lessons, *shape, rng)
    if not earlier:
        student.measure_taps(next(shuffled))
    seconds = 60 * settings["minutes"] * TRAINING_SHARE
    fitting.run(shuffled, workspace, rng, seconds=seconds, steps=settings["steps"])
    blueprint.write(output, file, student.weights(), settings["type"])
    steps = fitting.steps
    del fitting  # Its graph holds as much memory as judging needs.
    _free_device()
    return {
        "output": str(output),
        "bytes": output.stat().st_size,
        "workspace": str(workspace.folder),
        "conversations": len(lessons),
        "steps": steps,
        "held_out": len(judged),
        "tokens_per_step": _judge(student, sheets(judged, *shape)),
    }


def _target(settings: Settings) -> Model:
    if not (settings["model"] or settings["hf_repo"]) or not settings["output"]:
        raise ConfigError("Name the target and the output: -m TARGET.gguf -o DRAFTER.gguf.")
    path = expanded(settings["model"] or fetch_model(settings["hf_repo"]))
    file, registry = open_gguf(path), Registry.discover()
    architecture = registry.find(registry.architectures, file.architecture, "architecture")
    target = architecture.describe(file, registry.settings())
    check_trainable(target)
    return target


def _output(settings: Settings) -> Path:
    output = expanded(settings["output"])
    check_output(output)
    holds_something = output.exists() and output.stat().st_size
    if holds_something and not open_gguf(output).architecture.startswith(ARCHITECTURE):
        raise ConfigError(f"{output} is a model, not a drafter. Choose another name with -o.")
    return output


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("PyTorch finds no GPU. Install its CUDA build, or use --device cpu.")
    if name == "auto" and not torch.cuda.is_available():
        log.warning("PyTorch finds no GPU. On the CPU, a useful drafter takes days to train.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _free_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _recipe(target: Model, settings: Settings) -> dict[str, Any]:
    checksum = 0
    for weight in target.file.weights.values():
        checksum = zlib.crc32(weight.bytes()[0].tobytes(), checksum)
    flags = ("--layers", "--block-size", "--length")
    return {"target": checksum} | {flag: settings[flag[2:].replace("-", "_")] for flag in flags}


def _batch_size(student: Student, target: Model, length: int) -> int:
    """Enough to keep a GPU busy, within its memory. The logits and their gradient take most."""
    if not student.tap_sizes.is_cuda:
        return 8
    ids, rows = student.drafter.token_ids, anchors_per_line(length) * student.drafter.block
    columns = target.vocabulary_size if ids is None else len(ids)
    needed = rows * (16 * columns + 400 * target.width) + length * 200 * target.width
    states = 12 * sum(tensor.numel() for tensor in student.parameters.values())
    return max(1, min(32, int(0.7 * (torch.cuda.mem_get_info()[0] - states) / needed)))


def _make_data(
    target: Model, network: Network, author: Author, workspace: Workspace, settings: Settings
) -> None:
    earlier, spent = workspace.conversations()
    count, fresh = len(earlier), list[Conversation]()
    seconds, enough = 60 * settings["minutes"] * DATA_SHARE, settings["conversations"]
    began, shown = time.monotonic(), 0.0

    def done() -> float:
        by_time = (spent + time.monotonic() - began) / seconds
        return min(1.0, max(by_time, count / enough if enough else 0.0))

    def save() -> None:
        nonlocal spent, began
        now = time.monotonic()
        workspace.add_conversations(fresh, now - began)
        spent, began = spent + now - began, now
        fresh.clear()

    if done() >= 1:
        return
    torch.manual_seed(settings["seed"] + count)
    scripts = author.scripts(count, np.random.default_rng([settings["seed"], count]))
    rows = rows_that_fit(target, network, author.length)
    sampler = Sampler(target, network, rows, author.length)
    with progress.bar("Writing conversations", 100) as advance:

        def more() -> bool:
            nonlocal shown
            share = done()
            advance(100 * (share - shown))
            shown = share
            if fresh and time.monotonic() - began >= SAVE_SECONDS:
                log.info("writing", done=f"{share:.0%}", conversations=count)
                save()
            return share < 1

        try:
            for conversation in author.write(sampler, scripts, more):
                fresh.append(conversation)
                count += 1
        finally:
            save()


def _judge(student: Student, held_out: Iterator[Sheet]) -> float | None:
    counts = [student.acceptance(sheet) for sheet in held_out]
    if not counts:
        return None
    tokens, steps = np.sum(counts, 0)
    return float(tokens / steps)
