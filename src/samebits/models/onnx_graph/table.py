"""The table of ONNX operators that have a PyTorch form.

A function's parameters are the node's inputs in order and its attributes by name, which also serves the old opsets in
which those inputs were attributes. `opset`, `outputs` (their number) and `single` (the dtype that stands for float32)
are given to those that name them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

OPERATORS: dict[str, Callable[..., Any]] = {}
F = TypeVar("F", bound=Callable[..., Any])


class Unusual(Exception):
    """The PyTorch form does not cover these settings, so ONNX's evaluator takes the node."""


def operator(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = function
        return function

    return register


def require(usual: object) -> None:
    if not usual:
        raise Unusual


def numbers(values: Any) -> list[Any]:
    """An input or an attribute as a list, which is empty if it is absent."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())
