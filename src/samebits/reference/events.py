"""What a float64 run shows beside its values: the model's choices, and results that float16 cannot hold."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from samebits.reference.shadow import Shadow
from samebits.reference.widening import Operation, is_float

_RANKINGS = {"topk", "sort"}
_ARBITRARY_SIGNS = {"_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_qr"}
_STEPS = {
    *_RANKINGS,
    *("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "remainder", "fmod", "floor_divide", "histc"),
    *("argmax", "argmin", "max", "min", "_local_scalar_dense"),
    *_ARBITRARY_SIGNS,
    *("linalg_eigvals", "_linalg_eigvals"),
}
# These give integers or booleans that rounding does not move, or that no model reads.
_NO_CHOICE = ("eq", "ne", "is", "any", "all", "max_pool", "adaptive_max_pool", "_embedding_bag")


@dataclass
class Events:
    chooses: bool = False
    """Some operator turns a small change into a step: a threshold, a ranking, a floor or an arbitrary sign."""
    arbitrary_signs: bool = False
    """Some operator gives vectors that are as right when negated."""
    rankings: set[tuple[int, ...]] = field(default_factory=set)
    """The shape of each sort, top-k or suppression, up to and with the axis that it orders."""
    overflow: tuple[str, float] | None = None
    """The first operator with a float16 result beyond that format's range, and the result."""


class WatchedShadow(Shadow):
    def __init__(self, working: torch.dtype) -> None:
        super().__init__(working)
        self.events = Events()

    def compute(self, operation: Operation, values: list[Any], dtype: torch.dtype) -> list[Any]:
        results, name, events = super().compute(operation, values, dtype), operation.name, self.events
        integers = any(isinstance(result, Tensor) and not is_float(result) for result in results)
        if operation.floats:
            events.chooses |= name in _STEPS or (integers and not name.startswith(_NO_CHOICE))
        events.arbitrary_signs |= name in _ARBITRARY_SIGNS
        if name in _RANKINGS:
            events.chooses = True
            place = 2 if name == "topk" else 1
            axis = operation.args[place] if len(operation.args) > place else operation.kwargs.get("dim", -1)
            shape = tuple(results[0].shape) or (1,)
            events.rankings.add(shape[: axis % len(shape) + 1])
        elif name == "nms":
            events.rankings.add(tuple(results[0].shape))
        if dtype == torch.float16 and events.overflow is None:
            sizes = (beyond_range(result, dtype) for result in results if is_float(result))
            events.overflow = next(((name, size) for size in sizes if size is not None), None)
        return results


def is_mask(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Where values are the lowest float, or a sum of a few such masks, which stands for minus infinity."""
    masks = values.double() / torch.finfo(dtype).min
    summed = ((masks - masks.round()).abs() < 0.01) & (masks > 0.5) & (masks < 3.5)
    return summed | (values.double() < torch.finfo(torch.float32).min / 2)


def beyond_range(values: Tensor, dtype: torch.dtype) -> float | None:
    """The largest finite value that becomes an infinity in `dtype`, masks aside."""
    if not values.is_floating_point() or values.layout != torch.strided:
        return None
    lost = values[values.to(dtype).isinf() & values.isfinite()]
    lost = lost[~is_mask(lost, dtype)]
    return float(lost[lost.abs().argmax()]) if len(lost) else None
