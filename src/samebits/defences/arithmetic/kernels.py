"""The four steps that everything else is built from, each on whichever kernel can run it."""

import math
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samebits import torch_private
from samebits.defences.arithmetic import (
    LEAST_OVERLAP,
    MOST_PRODUCTS,
    MOST_TERMS,
    PRODUCT_FLOOR,
    VERSION,
    formulas,
    native,
    portable,
)
from samebits.defences.arithmetic.shapes import Axes
from samebits.errors import NotExact

KERNELS = ("int16", "float64")
_PLAIN_AXES = Axes()


class Arithmetic(NamedTuple):
    kernel: str = KERNELS[0]
    version: int = VERSION


chosen: ContextVar[Arithmetic] = ContextVar("arithmetic", default=Arithmetic())  # noqa: B039


def _kernel(*operands: Tensor) -> ModuleType:
    """The native loops read memory directly, so they would bypass a tracer or a BLAS backend that watches operators."""
    plain = chosen.get().kernel == "int16" and not torch_private.jit_is_tracing()
    plain = plain and all(getattr(each, "bystander", False) for each in torch_private.operator_modes())
    for operand in operands:
        if operand.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise NotExact(f"it has float32's precision at most, and got {operand.dtype}")
        if operand.layout != torch.strided or operand.is_nested:
            raise NotExact("it takes dense tensors, and got a sparse or nested one")
        # The memory of a lazily negated view holds the opposite values.
        plain = plain and operand.is_cpu and type(operand) in (Tensor, nn.Parameter) and not operand.is_neg()
    return native if plain else portable


def _check_terms(count: int, most: int) -> None:
    if count > most:
        raise NotExact(f"it sums {count:,} terms, and the limit is {most:,}")


def apply(formula: formulas.Formula, values: Tensor) -> Tensor:
    """A formula on each element, as float32."""
    return _kernel(values).apply(formula, values.float())  # type: ignore[no-any-return]


def total(rows: Tensor) -> Tensor:
    """The sums over the last axis, which stays with length 1, as float64."""
    _check_terms(rows.shape[-1], MOST_TERMS)
    if not rows.numel():
        return rows.new_zeros((*rows.shape[:-1], 1), dtype=torch.float64)
    return _kernel(rows).total(rows.float())  # type: ignore[no-any-return]


def pairwise(left: Tensor, right: Tensor) -> Tensor:
    """(..., M, K) and (..., N, K) to float32 (..., M, N): the `total` of each pair's float32 products."""
    _check_terms(left.shape[-1], MOST_TERMS)
    if not (left.numel() and right.numel()):
        return left.new_zeros((*left.shape[:-1], right.shape[-2]), dtype=torch.float32)
    return _kernel(left, right).pairwise(left.float(), right.float())  # type: ignore[no-any-return]


def product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    axes: Axes = _PLAIN_AXES,
    floor: float = PRODUCT_FLOOR,
    least_overlap: int = LEAST_OVERLAP,
) -> Tensor:
    """Each row of `left` with each row of `right`, as float32. `bias` has one value for each row of `right`.

    A row of `right` is scaled as if its largest magnitude were at least `floor`.
    """
    first, second = tuple(left.shape), tuple(right.shape)
    summed, shared = first[-axes.summed :], first[: axes.shared]
    fits = (summed, shared) == (second[-axes.summed :], second[: axes.shared])
    if not fits or (bias is not None and bias.shape != second[: -axes.summed]):
        raise RuntimeError(f"shapes {first} and {second}, or the bias, cannot be multiplied")
    _check_terms(math.prod(summed), MOST_PRODUCTS)
    if not (left.numel() and right.numel()):
        empty = left.new_zeros(axes.result(left.shape, right.shape), dtype=torch.float32)
        return empty.permute(axes.order) if axes.order else empty if bias is None else empty + bias
    kernel = _kernel(left, right) if bias is None else _kernel(left, right, bias)
    least_overlap = least_overlap if chosen.get().version > 1 else 0
    return kernel.product(left, right, bias, axes, floor, least_overlap)  # type: ignore[no-any-return]
