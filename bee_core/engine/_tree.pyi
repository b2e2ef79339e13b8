from collections.abc import Sequence

from ..contracts.arrays import Ints

class TokenTree:
    size: int
    depth: int
    def __init__(self, anchor: int, capacity: int) -> None: ...
    @property
    def tokens(self) -> Ints: ...
    @property
    def parents(self) -> Ints: ...
    @property
    def depths(self) -> Ints: ...
    def source(self, node: int) -> int: ...
    def child(self, node: int, token: int) -> int: ...
    def merge(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None,
        source: int,
        max_depth: int,
        vocabulary_size: int,
    ) -> None: ...
