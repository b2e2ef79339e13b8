"""A projector file: llama.cpp's mmproj GGUF, checked as it is read."""

from __future__ import annotations

import attrs
import numpy as np

from bee_core import ModelError
from bee_core.contracts.arrays import Floats
from bee_core.contracts.ops import Linear
from bee_core.contracts.weights import ModelFile, Weight

CHANNELS = 3


class Projector:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.width = file.count("vision.embedding_length")
        self.layers = file.count("vision.block_count")
        self.heads = file.count("vision.attention.head_count")
        self.epsilon = file.number("vision.attention.layer_norm_epsilon")
        self.patch = file.count("vision.patch_size")
        # The square image for which the position table was learned.
        self.side = file.count("vision.image_size", minimum=self.patch)
        self.mean, self.deviation = self._per_channel("mean"), self._per_channel("std")
        if self.width % self.heads or self.epsilon <= 0 or self.deviation.min() <= 0:
            raise file.damaged("has heads, an epsilon or an image deviation that cannot be right")

    @staticmethod
    def type_of(file: ModelFile) -> str:
        """Its family's name. Refuses a file that is no projector for images."""
        if file.architecture != "clip" or not file.metadata.get("clip.has_vision_encoder"):
            raise ModelError(
                f"{file.path} is not a projector for images. Give --mmproj the model's "
                "mmproj-*.gguf file."
            )
        get = file.metadata.get
        return str(get("clip.projector_type") or get("clip.vision.projector_type"))

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def linear(self, name: str, *shape: int) -> Linear:
        weight = self.file.weight(f"{name}.weight", *shape)
        return Linear(weight, self.file.optional(f"{name}.bias", weight.rows))

    def norm(self, name: str, width: int | None = None) -> tuple[Weight, Weight]:
        size = width or self.width
        weight, bias = (self.file.weight(f"{name}.{x}", size) for x in ("weight", "bias"))
        return weight, bias

    def patch_kernel(self, name: str) -> Weight:
        """A convolution whose stride is its size, as a matrix over flattened patches."""
        kernel = self.file.weight(name, self.width, CHANNELS, self.patch, self.patch)
        return attrs.evolve(kernel, shape=(self.width, CHANNELS * self.patch**2))

    def _per_channel(self, name: str) -> Floats:
        key = f"clip.vision.image_{name}"
        values = self.file.metadata.get(key)
        if not isinstance(values, np.ndarray) or values.shape != (CHANNELS,):
            raise self.file.damaged(f"lacks the {CHANNELS} numbers of {key}")
        if not np.isfinite(values).all():
            raise self.file.damaged(f"has NaN or infinity in {key}")
        return values.astype(np.float32)
