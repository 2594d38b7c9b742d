"""Running totals of how far apart two backends' outputs are. Nothing here keeps an output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends.backend import Traits
from samebits.comparison.results import Distances
from samebits.tasks.driving import Output


class PairStatistics:
    def __init__(self) -> None:
        self.identical = True
        self._elements = self._differing = 0
        self._sum = self._max_absolute = self._max_relative = self._max_ulps = 0.0
        self._ulp_counts = torch.zeros(67, dtype=torch.long)

    def add_outputs(self, first: trees.Leaves, second: trees.Leaves, rows: int) -> Tensor:
        """Returns how far apart the two are on each row, on a scale that does not hide small elements."""
        scores = torch.zeros(rows, dtype=torch.float64)
        if not comparable(first, second):
            self.identical = False
            return scores + torch.inf
        for one, other in zip(first.values(), second.values(), strict=True):
            self._elements += floats.real(one).numel()
            if floats.same_bits(one, other):
                self._ulp_counts[0] += floats.real(one).numel()
                continue
            self.identical = False
            if one.numel():
                scores = scores.maximum(self._add(floats.real(one), floats.real(other), rows))
        return scores

    def _add(self, one: Tensor, other: Tensor, rows: int) -> Tensor:
        gap = floats.distance(one, other)
        size = torch.maximum(one.double().abs(), other.double().abs()).nan_to_num_(0, 0)
        both_floats = one.is_floating_point() and other.is_floating_point()
        ulps = (floats.ulp_distance(one, other) if both_floats else gap).masked_fill(gap == 0, 0)
        self._differing += int(gap.count_nonzero())
        self._sum += float(gap.sum())
        self._max_absolute = max(self._max_absolute, float(gap.max()))
        self._max_relative = max(self._max_relative, float((gap / size).nan_to_num_(0, torch.inf).max()))
        self._max_ulps = max(self._max_ulps, float(ulps.max()))
        self._ulp_counts += (ulps.log2().ceil_() + 1).clamp_(0, 66).long().flatten().bincount(minlength=67)
        by_row = (rows if one.shape[:1] == (rows,) else 1, -1)
        gap, size = gap.reshape(by_row), size.reshape(by_row)
        if not both_floats:
            return torch.where(gap.any(1), torch.inf, 0.0)
        # An element is measured against the usual size of its own column, so that it may pass near zero.
        usual = size + size.mean(0) + 0.01 * size.median(1, keepdim=True).values
        return (gap / usual).nan_to_num_(0, torch.inf).amax(1)

    def add_effects(self, first: Output, second: Output, traits: Sequence[Traits]) -> Tensor:
        """Returns how far apart the two leave the inputs and buffers that both can show."""
        shown = {
            "input": all(side.writes_inputs for side in traits),
            "buffer": all(side.shows_buffers for side in traits),
        }
        one, other = (
            {path: values for path, values in output.effects.items() if shown[path.partition(" ")[0]]}
            for output in (first, second)
        )
        effects = PairStatistics()
        gap = effects.add_outputs(one, other, 1)
        self.identical &= effects.identical
        return gap

    @property
    def distances(self) -> Distances | None:
        if not self._elements:
            return None
        middle = int((self._ulp_counts.cumsum(0) * 2 >= self._elements).nonzero()[0])
        return Distances(
            self._max_absolute,
            self._sum / self._elements,
            self._max_relative,
            self._max_ulps,
            2.0 ** (middle - 1) if middle else 0.0,
            self._differing / self._elements,
        )


def comparable(first: trees.Leaves, second: trees.Leaves, any_lengths: bool = False) -> bool:
    return first.keys() == second.keys() and all(
        first[path].ndim == second[path].ndim if any_lengths else first[path].shape == second[path].shape
        for path in first
    )
