"""Operators with several right results: which of equal elements is taken, and in what order they come."""

from typing import Any

import torch
from torch import Tensor

from samebits.reference.noise import Noise
from samebits.reference.widening import Operation, is_float

_WITH_POSITIONS = {"max", "min", "topk", "sort", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
_POOLS_WITH_POSITIONS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool", "fractional_max")
_HUGE = 1e300


def selects(operation: Operation) -> bool:
    """Whether it returns the position of an element that others may tie with."""
    if operation.name in _WITH_POSITIONS:
        return operation.argument("dim") is not None and not operation.argument("stable")
    return operation.name in ("argmax", "argmin") or operation.name.startswith(_POOLS_WITH_POSITIONS)


def select(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Break ties at random, and shuffle what comes in no promised order."""
    original = values[0]
    # Float64 has no room between integers as large as hashes.
    roomy = original.is_floating_point() or bool(original.double().abs().max() < 2**40)
    results = operation.run([_untied(original, noise) if roomy else original, *values[1:]])
    if is_float(results[0]) and original.is_floating_point():
        results[0] = torch.where(results[0].abs() > _HUGE / 2, results[0] * torch.inf, results[0])
    elif is_float(results[0]):
        results[0] = results[0].round().to(original.dtype)
    if operation.name == "topk" and not operation.argument("sorted"):
        axis = operation.argument("dim")
        order = noise.draws(results[0]).argsort(axis, descending=noise.gain < 0)
        return [result.gather(axis, order) for result in results]
    return results


def mode(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Any position of the commonest value."""
    commonest, position = operation.run(values)
    data, axis = torch.atleast_1d(values[0]), operation.argument("dim")
    holders = data == commonest.reshape(data.narrow(axis, 0, 1).shape)
    return [commonest, (holders * (2 + noise.draws(data))).argmax(axis).view(position.shape)]


def unique(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """With `sorted=False`, the values may come in any order."""
    found, inverse, *counts = operation.run(values)
    if operation.argument("sorted") or not found.numel():
        return [found, inverse, *counts]
    order = noise.draws(found).argsort(descending=noise.gain < 0)
    return [found[order], order.argsort()[inverse], *(count[order] if count.numel() else count for count in counts)]


def suppress_overlaps(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Non-maximum suppression. Equal scores come in any order, and an overlap at the threshold falls either side."""
    boxes, scores, threshold = values
    # The sides, areas and ratio are each rounded, and only their effect on the comparison matters.
    threshold *= 1 + 3 * noise.size(0.3) * noise.gain * float(noise.draws(scores.new_empty(())))
    return operation.run([noise.shaken(boxes, noise.stored), _untied(scores, noise), threshold])


def _untied(values: Tensor, noise: Noise) -> Tensor:
    """In float64, with equal values parted by less than their own type can hold. Infinities become huge numbers."""
    if not values.is_floating_point():
        return noise.blurred(values.double(), 1 / 64)
    size = 2.0**-48 if noise.dtype == torch.float64 else 2.0**-36
    return noise.blurred(noise.shaken(values.clamp(-_HUGE, _HUGE), size), 1 / _HUGE)
