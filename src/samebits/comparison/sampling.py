"""Choose the samples that get the slow float64 run, while their batch is still at hand."""

import bisect
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits import trees

FREE_WORK = 3e10
"""Multiply-adds of reference work that any comparison may spend: a few seconds."""
SHARE = 0.02
"""And this share of one reference pass over all samples."""
_FREE_IF_QUANTISED = 1e9
_RUNS_PER_SAMPLE = 4
_ALWAYS = 4
"""Samples with a changed answer or a NaN on every side that are judged whatever they cost."""
_FOR_A_TREND = 16
"""Samples that are judged whatever they cost, once a pair's differences all point one way."""
_ALIGNED = 0.2


class _Trend:
    """Whether the differences between two backends' outputs share a direction, or grow with the outputs."""

    def __init__(self) -> None:
        self._count, self._total = 0, torch.zeros(())
        self._squares = self._along = self._size = 0.0

    def add(self, first: Tensor, second: Tensor) -> None:
        values = first.float().nan_to_num(0, 0, 0).clamp_(-1e9, 1e9)
        differences = (second.float() - first).nan_to_num_(0, 0, 0).clamp_(-1e9, 1e9)
        self._count, self._total = self._count + len(values), self._total + differences.sum(0)
        self._squares += float(differences.square().sum())
        self._along += float((differences * values).sum())
        self._size += float(values.square().sum())

    @property
    def is_aligned(self) -> bool:
        # The sum of the products of every two samples' differences, which is near zero for rounding.
        shared = float(self._total.square().sum()) - self._squares
        offset = shared > _ALIGNED * (self._count - 1) * self._squares
        return self._count > 3 and (offset or self._along**2 > _ALIGNED * self._squares * self._size)


class Sampler:
    def __init__(self, seed: int, pairs: int = 1, quantised: bool = False) -> None:
        """For one of `pairs` pairs of backends, which share the allowance.

        A `quantised` pair gets a small one. Its differences and changed answers point to no fault in rounding.
        """
        self._pairs, self._quantised = pairs, quantised
        self._random = random.Random(seed)
        self._scores: list[float] = []
        self._seen = self._notable = 0
        self._work_per_sample = 0.0
        self._trends: dict[object, _Trend] = {}

    def watch(self, first: trees.Leaves, second: trees.Leaves, rows: int) -> None:
        """Follow a half-precision pair's differences, where a systematic error takes several samples to show."""
        for path, values in first.items() if len(self._scores) < _FOR_A_TREND else ():
            other = second.get(path)
            if (
                values.is_floating_point()
                and values.shape[:1] == (rows,)
                and other is not None
                and other.shape == values.shape
            ):
                self._trends.setdefault((path, values.shape[1:]), _Trend()).add(values, other)

    def urgent(self, scores: Tensor, notable: Tensor) -> list[int]:
        """Rows to judge at any cost. `scores` says how far the backends are apart on each row."""
        self._seen += len(scores)
        worst = int(scores.argmax())
        factor = 8 if self._quantised else 1.5
        rows = {worst} if not self._scores or scores[worst] > factor * self._scores[-1] else set()
        for row in notable.nonzero().flatten().tolist()[: max(0, (not self._quantised) * _ALWAYS - self._notable)]:
            rows.add(row)
            self._notable += 1
        return sorted(rows)

    def further(self, scores: Tensor, notable: Tensor, done: Sequence[int], spent: float) -> list[int]:
        """Rows unlike those judged so far, and then as many as the allowance affords."""
        usual = self._scores[(len(self._scores) - 1) // 2] if self._scores else 0.0
        # The few samples judged so far may all be ties that jumped, which must not set the standard.
        unusual = scores > 8 * min(usual, float(scores.median()) or usual)
        unusual = torch.zeros_like(unusual) if self._quantised else unusual | (scores == torch.inf)
        ranked = [row for row in (scores + 1e9 * notable).argsort(descending=True).tolist() if row not in done]
        rows = [row for row in ranked if unusual[row]]
        rest = [row for row in ranked if not unusual[row]]
        budget = _FREE_IF_QUANTISED if self._quantised else FREE_WORK + SHARE * self._seen * self._work_per_sample
        allowance = (budget - spent) / self._pairs
        affordable = int(allowance / max(1.0, _RUNS_PER_SAMPLE * self._work_per_sample)) - len(rows)
        if any(trend.is_aligned for trend in self._trends.values()):
            affordable = max(affordable, _FOR_A_TREND - len(self._scores) - len(rows))
        while rest and affordable > 0:
            at_random = (len(self._scores) + len(rows)) % 2
            rows.append(rest.pop(self._random.randrange(len(rest)) if at_random else 0))
            affordable -= 1
        return sorted(rows)

    def record(self, scores: Tensor, work_per_sample: float) -> None:
        """Note the rows just judged, and the work of one reference pass over one of them."""
        for score in scores[scores < torch.inf].tolist():
            bisect.insort(self._scores, score)
        self._work_per_sample = work_per_sample
