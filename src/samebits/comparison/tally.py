"""Running totals for one pair of backends. Nothing here keeps an output."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.results import Distances
from samebits.results import Rate


class Tally:
    def __init__(self) -> None:
        self.identical = True
        self.flips: set[int] = set()
        self.answered = 0
        self.max_cosine: float | None = None
        self.margins, self.differences = array("d"), array("d")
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

    def add_answers(self, first: Tensor, second: Tensor, samples: Sequence[int]) -> Tensor:
        """Returns which rows changed."""
        changed = (floats.distance(first, second) > 0).any(1) if first.shape == second.shape else torch.ones(len(first))
        self.flips |= {samples[row] for row in changed.nonzero().flatten().tolist()}
        self.answered += len(first)
        return changed.bool()

    def add_margins(self, margins: Tensor, first_scores: Tensor, second_scores: Tensor) -> None:
        self.margins.extend(margins.tolist())
        self.differences.extend(floats.distance(first_scores, second_scores).reshape(len(margins), -1).amax(1).tolist())

    @property
    def flip_rate(self) -> Rate | None:
        return Rate.of(len(self.flips), self.answered) if self.answered else None

    @property
    def at_risk(self) -> Rate | None:
        if not self.margins:
            return None
        reach = 2 * max(self.differences)
        return Rate.of(sum(margin <= reach for margin in self.margins) if reach else 0, len(self.margins))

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


def comparable(first: trees.Leaves, second: trees.Leaves) -> bool:
    return first.keys() == second.keys() and all(first[path].shape == second[path].shape for path in first)
