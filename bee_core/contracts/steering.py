"""Guards and constraints. Both see only accepted tokens, so speculation needs no rollback."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import attrs
import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .model import Vocabulary
from .options import Settings


class Constraint(Protocol):
    """Limits the next token, as a grammar does."""

    @property
    def active(self) -> bool:
        """False while `restrict` would do nothing, which spares a copy of the row of logits."""

    def restrict(self, logits: Floats) -> None:
        """Set the logit of every forbidden token to -inf, in place."""

    def advance(self, token: int) -> None: ...


@runtime_checkable
class MaskConstraint(Constraint, Protocol):
    """A constraint that only forbids tokens. The engine then needs no whole row of logits.

    It asks for the mask while the model's pass runs, in place of calling `restrict`.
    """

    def mask(self) -> NDArray[np.uint32] | None:
        """Bit t % 32 of word t // 32 is set if token t may come next; None allows every token.

        Tokens beyond the last word are forbidden. It need only stay valid until `advance`.
        """

    def allows(self, tokens: Sequence[int]) -> int:
        """How many of these drafts could come next, one after another. It changes no state.

        Too high an answer only wastes drafts, so a constraint that is unsure may count them all.
        """


@attrs.frozen(kw_only=True)
class Intervention:
    """Emit `force` next, in place of what the model chose; or stop, naming the reason."""

    force: tuple[int, ...] = ()
    stop: str = ""


class Guard(Protocol):
    """Watches one reply."""

    def review(self, token: int) -> Intervention | None:
        """Judge a token that the model chose, before it is emitted."""

    def advance(self, token: int, forced: bool) -> None:
        """Take note of an emitted token."""

    def report(self) -> Mapping[str, Any]:
        """Fields for the result's `reports`. A `notice` is shown to a user at the terminal."""


class Thinking(Protocol):
    """Where one reply stands. It takes in each token before guards and constraints do."""

    @property
    def inside(self) -> bool:
        """Whether the reply is in a thought."""

    def closing(self, last_words: str = "") -> tuple[int, ...]:
        """The tokens that end a thought, in this model's format."""


class _NoThinking:
    inside = False

    def closing(self, last_words: str = "") -> tuple[int, ...]:
        return ()


@attrs.frozen(eq=False)
class GuardContext:
    settings: Mapping[str, Any]  # The engine's, with the request's overrides.
    vocabulary: Vocabulary
    prompt: tuple[int, ...]
    max_tokens: int
    thinking: Thinking = attrs.field(factory=_NoThinking, kw_only=True)


@attrs.frozen
class GuardType:
    name: str
    summary: str
    start: Callable[[GuardContext], Guard | None]  # None: nothing to guard in this request.
    # Raises ConfigError for settings that no request could use. Runs before any file is opened.
    check: Callable[[Settings], object] = attrs.field(default=lambda settings: None, kw_only=True)
