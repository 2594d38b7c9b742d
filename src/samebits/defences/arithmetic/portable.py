"""The `float64` kernel: PyTorch operators alone, so that it runs on any device and BLAS, and exports."""

import math

import torch
from torch import Tensor

from samebits.defences.arithmetic import DIGIT_BITS, PRODUCT_BITS, PRODUCT_FLOOR, SUM_BITS, SUM_FLOOR, formulas
from samebits.defences.arithmetic.shapes import Axes

_PIECE = 2**23
"""Elements that are widened at once."""
_LEAST_UNIT = PRODUCT_FLOOR * 2.0**-PRODUCT_BITS


def apply(formula: formulas.Formula, values: Tensor) -> Tensor:
    result: Tensor = formula(values.double()).float()
    return result


def _integers(rows: Tensor, bits: int, floor: float) -> tuple[Tensor, Tensor]:
    """Each row as float64 integers of at most 2^bits, and the value of its unit."""
    wide = rows.double()
    unit = formulas.ceiling(wide.abs().amax(-1, keepdim=True).clamp(min=wide.new_tensor(floor))) * 2.0**-bits
    return (wide / unit).round(), unit


def total(rows: Tensor) -> Tensor:
    integers, unit = _integers(rows, SUM_BITS, SUM_FLOOR)
    exact = integers.nan_to_num(0).long().sum(-1, keepdim=True).double() * unit
    extremes = rows.amax(-1, keepdim=True).double() + rows.amin(-1, keepdim=True).double()
    return torch.where(unit.isnan(), extremes, exact)


def _pieces(rows: Tensor, axis: int, size: int) -> list[Tensor]:
    """`rows` in parts along an axis, given the number of elements that all of it would take."""
    return [rows] if torch.compiler.is_exporting() else list(rows.chunk(-(-size // _PIECE), axis))


def pairwise(left: Tensor, right: Tensor) -> Tensor:
    parts = _pieces(left, -2, left.numel() * right.shape[-2])
    return torch.cat([total(part[..., None, :] * right[..., None, :, :])[..., 0] for part in parts], -2).float()


def _magnitudes(integers: Tensor) -> Tensor:
    """Without the low digit. It rounds down by way of `round`, which more runtimes have in float64 than `floor`."""
    return torch.round((integers.abs() - (2**DIGIT_BITS - 1) / 2) * 2.0**-DIGIT_BITS)


def _summed_at(wanted: Tensor, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The (S, M, N) products of (S, M, K) and (S, N, K), with the wanted ones summed from their float32 terms."""
    places = wanted.nonzero()
    for piece in [places] if torch.compiler.is_exporting() else places.split(_PIECE // left.shape[-1]):
        entry, row, column = piece.unbind(1)
        sums = total(left[entry, row].float() * right[entry, column].float())
        products = products.index_put((entry, row, column), sums[:, 0])
    return products


def product(left: Tensor, right: Tensor, bias: Tensor | None, axes: Axes, floor: float, least_overlap: int) -> Tensor:
    count, terms = math.prod(left.shape[: axes.shared]), math.prod(left.shape[-axes.summed :])
    shape, right = axes.result(left.shape, right.shape), right.reshape(count, -1, terms)
    columns, column_units = _integers(right, PRODUCT_BITS, floor)
    column_sizes = _magnitudes(columns).mT
    parts = []
    for part in _pieces(left, axes.shared, left.numel()):
        part = part.reshape(count, -1, terms)
        rows, row_units = _integers(part, PRODUCT_BITS, PRODUCT_FLOOR)
        high = (rows * 2.0**-DIGIT_BITS).round() * 2.0**DIGIT_BITS
        # One product for both digits, or a runtime could fuse the second with the addition and round twice.
        digits = (torch.cat([high, rows - high], 1) @ columns.mT).unflatten(1, (2, -1))
        exact = (digits[:, 0] + digits[:, 1]) * (row_units * column_units.mT)
        if least_overlap:
            usable = (row_units > _LEAST_UNIT) & (column_units.mT > _LEAST_UNIT)
            exact = _summed_at(usable & (_magnitudes(rows) @ column_sizes < least_overlap), exact, part, right)
        parts.append((exact if bias is None else exact + bias.double().reshape(count, 1, -1)).float())
    result = torch.cat(parts, 1).reshape(shape)
    return result.permute(axes.order).contiguous() if axes.order else result
