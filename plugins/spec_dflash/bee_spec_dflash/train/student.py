"""The drafter in training: many blocks of one line run in a single pass."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bee_core.contracts import ops
from bee_core.contracts.arrays import Floats
from bee_core.contracts.model import Model
from bee_core.contracts.weights import ModelFile

from ..drafter import describe
from . import teacher
from .blueprint import FUSION
from .fusing import fused
from .masks import Mask
from .network import Network, head_of
from .sheets import Sheet, anchors_per_line
from .teacher import Lesson

LABEL_TEMPERATURE = 0.6  # Drafts are mostly greedy, so the likeliest token counts for more.
LENIENCE = 0.5  # What a missed row leaves of the later rows' weight: a tree may still reach them.


class Blocks:
    """Each row sees the context from `firsts` to its anchor, and its own block up to itself."""

    def __init__(self, anchors: Tensor, firsts: Tensor, block: int, length: int) -> None:
        stops, starts = (each.int().repeat_interleave(block, 1) for each in (anchors, firsts))

        def sees(line: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            context = (starts[line, row] <= key) & (key < stops[line, row])
            return context | ((length + row // block * block <= key) & (key <= length + row))

        lines, rows = stops.shape
        self._mask = Mask(sees, lines, rows, length + rows, anchors.device)
        self._context: dict[int, tuple[Tensor, Tensor]] = {}

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        self._context[layer] = k, v

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (torch.cat(pair, 2) for pair in zip(self._context[op.layer], (k, v), strict=True))
        return self._mask.attend(q, k, v, op.scale)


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

    def lesson(self, sheet: Sheet) -> Lesson:
        return self._read(*map(self._network.upload, (sheet.tokens, sheet.starts)))

    def measure_taps(self, sheet: Sheet) -> None:
        taps = self.lesson(sheet).taps[self._network.upload(sheet.can_anchor)]
        sizes = taps.square().mean(0).sqrt()
        self.tap_sizes = sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-9)

    def logits(self, lesson: Lesson, anchors: Tensor, firsts: Tensor) -> Tensor:
        """[lines, anchors, block - 1, vocabulary]. Each block's context starts at `firsts`."""
        drafter, network = self.drafter, self._network
        blocks = Blocks(anchors, firsts, drafter.block, lesson.tokens.shape[1])
        network.run(drafter.context, lesson.taps / self.tap_sizes, lesson.positions, blocks)
        offsets = torch.arange(drafter.block, device=network.device)
        positions = lesson.positions.gather(1, anchors)[:, :, None] + offsets
        tokens = torch.full_like(positions, drafter.mask_token)
        tokens[:, :, 0] = lesson.tokens.gather(1, anchors)
        final, head = head_of(drafter.draft)
        (x,) = network.run(drafter.draft, tokens.flatten(1), positions.flatten(1), blocks, [final])
        return network.linear(x.unflatten(1, (-1, drafter.block))[:, :, 1:].contiguous(), head)

    def loss(
        self, tokens: Tensor, starts: Tensor, anchors: Tensor, firsts: Tensor, weights: Tensor
    ) -> Tensor:
        """Of an Exercise. The target's whole distribution teaches more than its token would."""
        lesson, (lines, length) = self._read(tokens, starts), tokens.shape
        labels = _labels(self._network.linear(lesson.final, head_of(self.drafter.draft)[1]))
        columns = anchors[:, :, None] + torch.arange(weights.shape[-1], device=anchors.device)
        line_starts = length * torch.arange(lines, device=anchors.device)[:, None, None]
        rows = line_starts + columns.clamp(max=length - 1)
        losses = _cross_entropy(self.logits(lesson, anchors, firsts), labels.flatten(0, 1), rows)
        return (losses * weights * _worth(losses.detach(), weights > 0)).sum()

    def acceptance(self, sheet: Sheet) -> tuple[int, int]:
        """The tokens and the verify steps that greedy drafts would take to give these answers."""
        lesson, (lines, length) = self.lesson(sheet), sheet.tokens.shape
        count, pieces = anchors_per_line(length), []
        for first in range(0, length, count):
            anchors = np.tile(np.arange(first, first + count).clip(max=length - 1), (lines, 1))
            firsts = np.take_along_axis(sheet.starts, anchors, 1)
            logits = self.logits(lesson, *map(self._network.upload, (anchors, firsts))).detach()
            pieces.append(logits.argmax(-1).cpu().numpy())
        drafts = np.concatenate(pieces, 1)
        if self.drafter.token_ids is not None:
            drafts = self.drafter.token_ids[drafts]
        written = steps = 0
        for line, start, (tokens, anchor, _) in sheet.places:
            written += len(tokens) - 1 - anchor
            while anchor < len(tokens) - 1:
                truth = tokens[anchor + 1 : -1][: drafts.shape[-1]]
                right = drafts[line, start + anchor, : len(truth)] == truth
                anchor, steps = anchor + 1 + int(right.cumprod().sum()), steps + 1
        return written, steps

    def weights(self) -> dict[str, Floats]:
        tensors = {name: tensor.detach() for name, tensor in self.parameters.items()}
        # A norm follows the fusion, so it may be scaled to where float16 is precise.
        tensors[FUSION] = tensors[FUSION] / self.tap_sizes * self.tap_sizes.median().clamp(min=1)
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def _read(self, tokens: Tensor, starts: Tensor) -> Lesson:
        return teacher.read(self._target, self._network, self.drafter.taps, tokens, starts)


@fused
def _labels(logits: Tensor) -> Tensor:
    return (logits.float() / LABEL_TEMPERATURE).softmax(-1).to(logits.dtype)


@fused
def _cross_entropy(logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    return -(labels[rows] * logits.float().log_softmax(-1)).sum(-1)


def _worth(losses: Tensor, real: Tensor) -> Tensor:
    """Each row's share in the expected length of its draft: it counts only if it is reached."""
    reach = ((LENIENCE + (1 - LENIENCE) * (-losses).exp()) * real).cumprod(-1)
    onward = reach.flip(-1).cumsum(-1).flip(-1)
    return onward / (1 + onward[..., :1])
