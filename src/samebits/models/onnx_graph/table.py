"""The table of ONNX operators that have a PyTorch form.

A function's parameters are the node's inputs in order and its attributes by name, which also serves the old opsets in
which those inputs were attributes. A subgraph arrives as a function of its inputs. `opset`, `outputs` (their number),
`single` (the dtype that stands for float32) and `cache` (a dict that lasts as long as the node) are given to those
that name them. Operators outside the default domain are listed as `domain.Name`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from samebits.models.onnx_graph.reading import DTYPES

OPERATORS: dict[str, Callable[..., Any]] = {}
EXTRAS = {"opset", "outputs", "single", "cache"}
F = TypeVar("F", bound=Callable[..., Any])


class Unusual(Exception):
    """The PyTorch form does not cover these settings, which the message may name."""


def operator(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = function
        return function

    return register


def require(usual: object, otherwise: str = "") -> None:
    if not usual:
        raise Unusual(otherwise)


def numbers(values: Any) -> list[Any]:
    """An input or an attribute as a list, which is empty if it is absent."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())


def dtype_of(number: int, single: torch.dtype) -> torch.dtype:
    """The dtype for one of ONNX's numbered types."""
    require(number in DTYPES, "a type that PyTorch does not compute with")
    return single if DTYPES[number] == torch.float32 else DTYPES[number]


def at_least_single(values: Tensor) -> Tensor:
    """Half precision as float32, in which kernels accumulate it."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def lowest(dtype: torch.dtype) -> float:
    """What no value of this type is below."""
    return -torch.inf if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).min


def first_extreme(x: Tensor, axis: int, largest: bool = True) -> Tensor:
    """The place of the first extreme along an axis, which is kept. A simulated `argmax` would break ties at random."""
    return x.sort(dim=axis, descending=largest, stable=True).indices.narrow(axis, 0, 1)


def running_error(terms: Any) -> Any:
    """How far each partial sum of an array's first axis is off, when its terms are added in turn in their own dtype."""
    return (terms.cumsum(0) - terms.cumsum(0, np.longdouble)).astype(np.float64)


def with_error(values: Tensor, error: Any) -> Tensor:
    """The same values, which a simulated backend moves by about `error` (an array), on top of their own rounding.

    It adds two terms that cancel, but for the rounding of their sum.
    """
    size = torch.as_tensor(np.asarray(error) / torch.finfo(values.dtype).eps, device=values.device).to(values.dtype)
    return values + torch.stack([size, -size]).sum(0)
