"""The table of rules, and what all of them use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from samebits.errors import NotExact

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)
Dims = int | Sequence[int] | None
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    """Enter a function under the given names, or else under its own."""

    def enter(function: R) -> R:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return enter


def floating_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        raise NotExact("it covers no complex numbers")
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.to(floating_dtype(values.dtype))


def divided(values: Tensor, number: float) -> Tensor:
    """CUDA multiplies by the reciprocal of a Python number, but divides by a tensor."""
    return values / values.new_full((), number)


def per_axis(setting: int | Sequence[int], count: int) -> tuple[int, ...]:
    given = tuple(setting) if isinstance(setting, Sequence) else (setting,)
    return given * count if len(given) == 1 else given
