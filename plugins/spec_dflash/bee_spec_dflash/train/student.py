"""The drafter in training: many blocks of one conversation run in a single pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bee_core.contracts import ops
from bee_core.contracts.arrays import Floats
from bee_core.contracts.model import Model
from bee_core.contracts.weights import ModelFile

from ..drafter import describe
from .blueprint import FUSION
from .conversations import Conversation
from .network import Network, NoCache, head_of

ANCHORS = 96  # Blocks for each conversation in a step.
LABELS = 8  # The target's likeliest tokens, which make a soft label.
LABEL_TEMPERATURE = 0.6  # Drafts are mostly greedy, so the likeliest token counts for more.
DECAY = 0.45  # Of a row's weight in the loss, in blocks: a late row is seldom reached.


class Lesson(NamedTuple):
    """The target's view of some conversations, padded to one length."""

    tokens: Tensor  # [sequences, length]
    taps: Tensor  # [sequences, length, width]
    final: Tensor  # What enters the target's head.


class Blocks:
    """Each row sees the context before its anchor, and its own block up to itself."""

    def __init__(self, anchors: Tensor, block: int, length: int, first: Tensor) -> None:
        rows = torch.arange(anchors.shape[1] * block, device=anchors.device)
        own = (rows[:, None] // block == rows // block) & (rows[:, None] >= rows)
        keys = torch.arange(length, device=anchors.device)
        before = keys < anchors.repeat_interleave(block, 1)[:, :, None]
        context = before & (keys >= first[:, None, None])
        self._mask = torch.cat([context, own.expand(len(anchors), -1, -1)], -1)[:, None]
        self._context: dict[int, tuple[Tensor, Tensor]] = {}

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        self._context[layer] = k, v

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The GPU's masked kernel wants a key head for each query head.
        k, v = (
            torch.cat(pair, 2).repeat_interleave(op.heads // op.kv_heads, 1)
            for pair in zip(self._context[op.layer], (k, v), strict=True)
        )
        return functional.scaled_dot_product_attention(q, k, v, self._mask, scale=op.scale)


class Student:
    def __init__(self, file: ModelFile, target: Model, network: Network) -> None:
        self.drafter = describe(file, target)
        self._target = target
        self._network = network
        self.parameters = {
            name: network.learn(weight) for name, weight in file.weights.items() if name != "d2t"
        }
        # Taps are divided by their size in each channel; `weights` folds that into the fusion.
        self.tap_sizes = torch.ones(len(self.drafter.taps) * target.width, device=network.device)

    def lesson(self, conversations: Sequence[Conversation]) -> Lesson:
        length = max(len(each.tokens) for each in conversations)
        tokens = np.zeros((len(conversations), length + -length % 16), np.int64)
        for row, conversation in zip(tokens, conversations, strict=True):
            row[: len(conversation.tokens)] = conversation.tokens
        rows, graph = self._on_device(tokens), self._target.graph
        wanted = [
            *(self._target.layer_outputs[tap] for tap in self.drafter.taps),
            head_of(graph)[0],
        ]
        *taps, final = self._network.run(graph, rows, _positions(rows), NoCache(), wanted)
        return Lesson(rows, torch.cat(taps, -1), final)

    def measure_taps(self, conversations: Sequence[Conversation]) -> None:
        taps = self.lesson(conversations).taps
        answers = [taps[row, c.answer : len(c.tokens)] for row, c in enumerate(conversations)]
        sizes = torch.cat(answers).square().mean(0).sqrt()
        self.tap_sizes = sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-9)

    def logits(self, lesson: Lesson, anchors: Tensor, first: Tensor | None = None) -> Tensor:
        """[sequences, anchors, block - 1, vocabulary]. The context starts at `first`."""
        drafter, network = self.drafter, self._network
        first = torch.zeros_like(anchors[:, 0]) if first is None else first
        blocks = Blocks(anchors, drafter.block, lesson.tokens.shape[1], first)
        network.run(
            drafter.context, lesson.taps / self.tap_sizes, _positions(lesson.tokens), blocks
        )
        positions = anchors[:, :, None] + torch.arange(drafter.block, device=network.device)
        tokens = torch.full_like(positions, drafter.mask_token)
        tokens[:, :, 0] = lesson.tokens.gather(1, anchors)
        final, head = head_of(drafter.draft)
        (x,) = network.run(drafter.draft, tokens.flatten(1), positions.flatten(1), blocks, [final])
        return network.linear(x.unflatten(1, (-1, drafter.block))[:, :, 1:], head)

    def loss(self, conversations: Sequence[Conversation], rng: np.random.Generator) -> Tensor:
        """Cross-entropy against the target's own distribution, which teaches more than a token."""
        lesson, block = self.lesson(conversations), self.drafter.block
        count = min(ANCHORS, lesson.tokens.shape[1] // 4)
        spread = (np.arange(count) + rng.random((len(conversations), count))) / count
        starts, stops = np.array([(c.answer, len(c.tokens) - 1) for c in conversations]).T[
            ..., None
        ]
        anchors = (starts + spread * (stops - starts)).astype(np.int64)
        sources = anchors[:, :, None] + np.arange(block - 1)  # Whose logits label each row.
        weights = (sources < stops[..., None]) * np.exp(-np.arange(block - 1) / (DECAY * block))
        weights *= (stops - starts)[..., None]  # A short answer has as many anchors as a long one.
        # In a long reply the first tokens fall out of the context, so half the lessons lack them.
        first = (rng.random(len(starts)) * starts[:, 0] * rng.integers(2, size=len(starts))).round()
        logits = self.logits(lesson, self._on_device(anchors), self._on_device(first))

        with torch.no_grad():
            head = head_of(self.drafter.draft)[1]
            values, ids = self._network.linear(lesson.final, head).topk(LABELS)
            sequences = torch.arange(len(anchors), device=ids.device)[:, None, None]
            rows = sequences, self._on_device(np.minimum(sources, stops[..., None]))
            chances = (values.float() / LABEL_TEMPERATURE).softmax(-1)[rows]
        losses = -(logits.log_softmax(-1, torch.float32).gather(-1, ids[rows]) * chances).sum(-1)
        return (losses * self._on_device((weights / weights.sum()).astype(np.float32))).sum()

    def acceptance(self, conversation: Conversation) -> tuple[int, int]:
        """The tokens and the verify steps that greedy drafts would take to give this answer."""
        tokens, lesson, drafts = conversation.tokens, self.lesson([conversation]), []
        for anchors in torch.arange(conversation.answer, len(tokens) - 1).split(ANCHORS):
            with torch.no_grad():
                logits = self.logits(lesson, anchors[None].to(self._network.device))
            drafts += logits[0].argmax(-1).tolist()
        ids = self.drafter.token_ids
        anchor, steps = conversation.answer, 0
        while anchor < len(tokens) - 1:
            draft = drafts[anchor - conversation.answer]
            truth = tokens[anchor + 1 : -1][: len(draft)]
            right = (np.array(draft) if ids is None else ids[draft])[: len(truth)] == truth
            anchor, steps = anchor + 1 + int(right.cumprod().sum()), steps + 1
        return anchor - conversation.answer, steps

    def weights(self) -> dict[str, Floats]:
        tensors = {name: tensor.detach() for name, tensor in self.parameters.items()}
        # A norm follows the fusion, so it may be scaled to where float16 is precise.
        tensors[FUSION] = tensors[FUSION] / self.tap_sizes * self.tap_sizes.median().clamp(min=1)
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._network.device)


def _positions(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device)[None]
