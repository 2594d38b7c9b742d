"""Sums, and what is made from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import torch_private
from samebits.defences.arithmetic import formulas, kernels
from samebits.defences.arithmetic.operators.table import RULES, Dims, divided, floating, rule
from samebits.errors import NotExact


def _over(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, reduce: Callable[..., Tensor]) -> Tensor:
    """`reduce` takes rows (..., K) to (..., 1)."""
    input = floating(input if dtype is None else input.to(dtype))
    given = range(input.ndim) if dim is None or dim in ((), []) else dim if isinstance(dim, Sequence) else [dim]
    dims = sorted(range(input.ndim)[each] for each in given) if input.ndim else []
    kept = [each for each in range(input.ndim) if each not in dims]
    if dims != [input.ndim - 1]:
        rows = input.permute(kept + dims)
        rows = rows.reshape(*rows.shape[: len(kept)], math.prod(rows.shape[len(kept) :]))
    else:
        rows = input
    shape = [1 if each in dims else size for each, size in enumerate(input.shape) if keepdim or each in kept]
    return reduce(rows).float().to(input.dtype).reshape(shape)


def average(rows: Tensor) -> Tensor:
    """The float32 mean over the last axis, which stays with length 1."""
    return divided(kernels.total(rows), rows.shape[-1]).float()


@rule("sum")
def total(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if not (dtype is None or dtype.is_floating_point):
        raise NotExact("it converts to integers on the way")
    return _over(input, dim, keepdim, dtype, kernels.total)


@rule()
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _over(input, dim, keepdim, dtype, average)


@rule()
def var(
    input: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)

    def reduce(rows: Tensor) -> Tensor:
        centred = rows - average(rows)
        lost = unbiased if correction is None else correction
        return divided(kernels.total(centred * centred), max(0, rows.shape[-1] - lost))

    return _over(input, dim, keepdim, None, reduce)


@rule()
def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return kernels.apply(formulas.sqrt, var(input, *args, **kwargs)).to(input.dtype)


@rule("linalg_vector_norm")
def vector_norm(
    input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    reductions: dict[float, Callable[[Tensor], Tensor]] = {
        1: lambda rows: kernels.total(rows.abs()),
        2: lambda rows: kernels.apply(formulas.sqrt, kernels.total(rows * rows.float()).float()),
        math.inf: lambda rows: rows.abs().amax(-1, keepdim=True),
    }
    if ord not in reductions:
        raise NotExact(f"it covers the orders 1, 2 and infinity, not {ord}")
    return _over(input, dim, keepdim, dtype, reductions[ord])


@rule()
def linalg_norm(input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    axes = input.ndim if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if ord not in (None, "fro") and axes > 1:
        raise NotExact("it covers no matrix norm but Frobenius's")
    return vector_norm(input, 2 if ord in (None, "fro") else ord, dim, keepdim, **options)


@rule()
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    pair = torch.broadcast_tensors(x1, x2)
    first, second = (each.float() / vector_norm(each, 2, dim, True).float().clamp(min=eps) for each in pair)
    return total(first * second, dim).to(x1.dtype)


def exponentials(rows: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    """exp(rows - peak), and its float32 sum over the last axis."""
    powers = kernels.apply(formulas.exp, rows - peak.to(torch.promote_types(peak.dtype, torch.float32)))
    return powers, kernels.total(powers).float()


def _log_total(rows: Tensor) -> tuple[Tensor, Tensor]:
    peak = rows.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return peak.float(), kernels.apply(formulas.log, exponentials(rows, peak)[1])


def _along(input: Tensor, dim: int, dtype: torch.dtype | None, change: Callable[[Tensor], Tensor]) -> Tensor:
    input = input if dtype is None else input.to(dtype)
    return change(input.transpose(dim, -1)).to(input.dtype).transpose(dim, -1).contiguous()


@rule()
def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _along(input, dim, dtype, lambda rows: torch.div(*exponentials(rows, rows.amax(-1, keepdim=True))))


@rule()
def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    def change(rows: Tensor) -> Tensor:
        peak, rest = _log_total(rows)
        return rows - peak - rest

    return _along(input, dim, dtype, change)


@rule()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _over(input, dim, keepdim, None, lambda rows: torch.add(*_log_total(rows)))


@rule()
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """A shared scale would let later terms change earlier sums. NumPy adds in order, in float64."""
    input = input if dtype is None else input.to(dtype)
    if input.is_complex():
        raise NotExact("it covers no complex numbers")
    if torch_private.is_exporting():
        raise NotExact("an exported graph may add in any order")
    return torch.from_numpy(input.double().numpy(force=True).cumsum(dim)).to(input).reshape(input.shape)


RULES["var_mean"] = lambda input, dim=None, unbiased=True, keepdim=False, *, correction=None: (
    var(input, dim, unbiased, keepdim, correction=correction),
    mean(input, None if isinstance(dim, bool) else dim, keepdim),
)
