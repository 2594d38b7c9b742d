"""Run a quantised graph as an honest runtime might, to see how far such a runtime's outputs can be from the graph's.

A value near a rounding boundary goes either way, floats have their own error, and a product with quantised weights may
take its activations in int8. Weights get no leeway.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BOUNDARY = 1 / 8
"""In steps: a value this near to a rounding boundary may cross it."""
LEAST_ERROR = 2**-14
"""The relative error of a float32 layer: its long sums, and its approximations of exp and erf."""
INEXACT = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "Normalization", "Gelu", "Erf", "max", "Sigmoid", "Tanh")
"""Parts of the names of operators whose floats get an error. The others may be masks or indices, and stay exact."""


@dataclass(frozen=True)
class Leeway:
    generator: torch.Generator
    epsilon: float = 0.0
    """Of the floats that the runtime computes in, if they are coarser than the graph's."""
    int8_activations: bool = False
    """Whether the runtime may quantise MatMulNBits' activations whatever its accuracy_level says."""

    def uniform(self, like: Tensor, width: float | Tensor) -> Tensor:
        """Noise between -width and width."""
        return (torch.rand(like.shape, generator=self.generator) * 2 - 1) * width


_CURRENT: ContextVar[Leeway | None] = ContextVar("leeway", default=None)


@contextmanager
def granted(leeway: Leeway | None) -> Iterator[None]:
    token = _CURRENT.set(leeway)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> Leeway | None:
    return _CURRENT.get()


def rounded(steps: Tensor) -> Tensor:
    leeway = current()
    return (steps + leeway.uniform(steps, BOUNDARY) if leeway else steps).round()


def with_float_error(values: Tensor, epsilon: float = 0.0) -> Tensor:
    """A layer's result, whose error follows each value and the typical size along its last axis."""
    if not (leeway := current()) or not values.is_floating_point() or not values.ndim:
        return values
    error = max(LEAST_ERROR, max(epsilon, leeway.epsilon, torch.finfo(values.dtype).eps) / 2)
    size = values.float().abs()
    return (values + leeway.uniform(values, (size + size.mean(-1, keepdim=True)) * error)).to(values.dtype)


def with_int8_error(activations: Tensor, block: int) -> Tensor:
    """As if each block of the last axis were quantised to int8. A block of 0 is the whole axis."""
    if not (leeway := current()):
        return activations
    width = activations.shape[-1]
    block = min(block or width, width)
    largest = functional.pad(activations.abs(), (0, -width % block)).unflatten(-1, (-1, block)).amax(-1)
    half_step = largest.repeat_interleave(block, -1)[..., :width] / 254
    return (activations + leeway.uniform(activations, half_step)).to(activations.dtype)
