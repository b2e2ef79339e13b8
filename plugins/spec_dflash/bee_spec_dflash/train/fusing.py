"""Small functions that become single kernels on a GPU. Their shapes must not vary within a run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


def fused(
    function: Callable[Concatenate[Tensor, Rest], Result],
) -> Callable[Concatenate[Tensor, Rest], Result]:
    @functools.cache
    def compiled() -> Callable[Concatenate[Tensor, Rest], Result]:
        return torch.compile(function, dynamic=False)  # type: ignore[no-any-return]

    def run(first: Tensor, /, *rest: Rest.args, **named: Rest.kwargs) -> Result:
        return (compiled() if first.is_cuda else function)(first, *rest, **named)

    return run
