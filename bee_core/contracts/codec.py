"""KV codecs: how a sealed page is stored, and the kernels that read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import attrs
import numpy as np

from .arrays import Bytes, Floats

PAGE_TOKENS = 128
SINK_TOKENS = 4  # A sequence's first tokens draw much of the attention, so they stay exact.


@attrs.frozen(eq=False)
class Hadamard:
    """The orthogonal basis D2 @ H @ D1, applied to each run of `size` channels of a head.

    H is Sylvester's Walsh-Hadamard matrix over sqrt(size); D1 and D2 hold +1 and -1.
    """

    signs_before: Floats
    signs_after: Floats

    @property
    def size(self) -> int:
        return len(self.signs_before)

    def matrix(self) -> Floats:
        index = np.arange(self.size)
        walsh = 1.0 - 2.0 * (np.bitwise_count(index[:, None] & index) & 1)
        signed = self.signs_after[:, None] * walsh * self.signs_before
        return np.asarray(signed / np.sqrt(self.size), np.float32)

    def apply(self, heads: Floats) -> Floats:
        return (heads.reshape(-1, self.size) @ self.matrix().T).reshape(heads.shape)


class PageFormat(Protocol):
    """One head's page of keys or of values, and the NumPy reference that judges its kernels.

    The backend applies `basis` before it stores anything, so a format never rotates. Pages never
    move between backends: kernels may order the `nbytes` as suits their hardware, and are judged
    by the values that they decode.
    """

    @property
    def head_dim(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The whole page, header included. A multiple of 16."""

    @property
    def basis(self) -> Hadamard | None: ...

    def encode(self, values: Floats, skip: int) -> Bytes:
        """Encode [PAGE_TOKENS, head_dim] finite float16 values.

        The first `skip` tokens are never read from this page and must not sway its header.
        """

    def decode(self, page: Bytes) -> Floats:
        """The [PAGE_TOKENS, head_dim] values that attention sees."""


@attrs.frozen
class Codec:
    """A cache type, as named by --cache-type-k and --cache-type-v."""

    name: str
    summary: str
    # The format for a head size. Raises ConfigError for a size that it cannot store.
    format: Callable[[int], PageFormat]
    # Ask core to measure per-channel key scales, so that outlier channels do no harm.
    balance_keys: bool = attrs.field(default=False, kw_only=True)
    # Said once at load, when the type is known to damage some models.
    caution: str = attrs.field(default="", kw_only=True)
    # For a type that stores values otherwise than keys. `format` is then for keys alone.
    value_format: Callable[[int], PageFormat] | None = attrs.field(default=None, kw_only=True)

    def format_for(self, head_dim: int, *, values: bool) -> PageFormat:
        return (self.value_format if values and self.value_format else self.format)(head_dim)


@attrs.frozen
class CodecKernels:
    """The kernels of one codec on one backend. Any package may supply a missing pair."""

    codec: str
    backend: str
    # Called at load. Each backend documents what it expects back: capsules, source fragments.
    load: Callable[[PageFormat], object]
