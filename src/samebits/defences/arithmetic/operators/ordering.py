"""Operators that do not round, but whose ties or overflows are left to each implementation."""

from typing import Any

import torch
from torch import Tensor

from samebits.defences.arithmetic.operators.table import rule


@rule()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    return torch.sort(input, dim=dim, descending=descending, stable=True)


@rule()
def argsort(*args: Any, **kwargs: Any) -> Any:
    return sort(*args, **kwargs).indices


@rule()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = (each.narrow(dim, 0, k).contiguous() for each in sort(input, dim, largest))
    return torch.return_types.topk((values, indices))


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as integers: NaN gives 0, and whatever is out of range gives the nearest end."""
    limits = torch.iinfo(dtype)
    # The largest int64 is no float64.
    return values.double().nan_to_num(0).clamp(limits.min, min(limits.max, 2**63 - 1024)).to(dtype)
