"""The lattice search: reach the boundary by rounded Newton steps, then solve the last stretch in integers.

Backends differ by about 1e-6 in the logits and one pixel step moves them by about 1e-3, so descent alone hits
the gap only by luck. The gradient predicts each step's effect, and sums of a few steps can cancel what is left.
"""

import math
from collections.abc import Iterator

import numpy as np

from samebits.chimeras.domain import Point
from samebits.chimeras.moves import Measured, Move, MovePool, fine_reach, stride
from samebits.chimeras.objectives import Slopes, cross_entropy, margins
from samebits.chimeras.target import SampleSearch

_TRIALS_PER_GRADIENT = 96
_MOST_MEASURED = 48
_PROBES_TO_GIVE_UP = 32
"""If the backends have given the same scores this often at the boundary, there is no gap to hit."""


def lattice(hunt: SampleSearch) -> Iterator[Point]:
    return _Walk(hunt).candidates()


class _Walk:
    def __init__(self, hunt: SampleSearch) -> None:
        self._hunt, self._space, self._classes = hunt, hunt.space, list(hunt.classes)
        self._point = hunt.space.start
        self._radius = 1.0
        self._longest = max(1.0, hunt.space.levels // 16)
        self._tried: set[int] = set()
        self._probes = 0
        self._gap = 0.0
        self._first_to_mean = np.zeros(len(self._classes) - 1)
        self._crowded = False
        self._energy = np.zeros(len(self._point))
        self._last, self._trust, self._strides = (False, math.inf), 1.0, 0

    def candidates(self) -> Iterator[Point]:
        while not self._is_hopeless():
            _, residual, slopes = self._hunt.gradients(self._point, self._objectives)
            self._note(slopes)
            if not slopes.any() or not np.isfinite(residual).all():
                self._kick(len(self._point))
            elif self._crowded or np.abs(residual).max() > fine_reach(slopes):
                self._stride(residual, slopes)
            else:
                yield from self._refine(slopes)

    def _objectives(self, scores: Point) -> Slopes:
        """The margins between the chosen classes; or, while another class is on top, how far they are from it."""
        self._crowded = bool((np.delete(scores, self._classes) > scores[self._classes].min()).any())
        return (cross_entropy if self._crowded else margins)(self._classes, scores)

    def _note(self, slopes: Point) -> None:
        """Keep a running mean of each coordinate's squared slope, on the scale of the latest gradient."""
        squares = (slopes**2).mean(0)
        self._energy = 0.2 * squares + 0.8 * self._energy * (squares.sum() / (self._energy.sum() or 1))

    def _room(self, radius: float) -> tuple[Point, Point]:
        space, point = self._space, self._point
        return point - np.maximum(space.low, -radius), np.minimum(space.high, radius) - point

    def _stride(self, residual: Point, slopes: Point) -> None:
        """The change stays within a radius, which grows only when no step inside it would do."""
        distance = float(np.abs(residual).max())
        if self._crowded == self._last[0]:
            self._trust = max(0.1, self._trust / 2) if distance > self._last[1] else min(1.0, self._trust * 1.25)
        self._last, self._strides = (self._crowded, distance), self._strides + 1
        aim = residual * (self._trust if self._crowded else max(self._trust, 0.7))
        move, suffices = stride(aim, slopes, *self._room(self._radius), self._longest)
        if not suffices or self._strides % 4 == 0:
            move, _ = stride(aim, slopes, *self._room(self._radius + self._longest), self._longest)
        self._point = self._moved(move)
        self._radius = max(self._radius, float(np.abs(self._point).max()))
        if not self._is_new(self._point):
            self._kick(4)

    def _refine(self, slopes: Point) -> Iterator[Point]:
        """Try cancelling moves from one base, and change the base only for a clearly better one."""
        residual, split = self._probe(self._point)
        if split:
            yield self._point
        measured, predicted = Measured(), self._predicted(residual, slopes)
        for trial in range(_TRIALS_PER_GRADIENT):
            reach = max(np.abs(residual).max() / 2, self._gap)
            combined = measured.cancelling(residual, reach) if len(measured) >= 3 and trial % 2 else iter(())
            move = next(filter(self._is_new_move, combined), None)
            if fresh := move is None:
                move = next(filter(self._is_new_move, predicted), None)
            if move is None or self._is_hopeless():
                break
            point = self._moved(move)
            left, split = self._probe(point)
            if split:
                yield point
            if np.abs(left).max() < np.abs(residual).max() / 2 and np.abs(residual).max() > self._gap:
                measured.forget_touching(move)
                self._point, residual = point, left
                predicted = self._predicted(residual, slopes)
            elif fresh and len(measured) < _MOST_MEASURED:
                measured.add(move, left - residual)
        self._kick(1)

    def _predicted(self, residual: Point, slopes: Point) -> Iterator[Move]:
        room = self._room(max(self._radius, self._space.levels // 128))
        yield from MovePool(residual, slopes, np.sqrt(self._energy), *room, self._hunt.rng).cancelling(
            residual, _TRIALS_PER_GRADIENT
        )

    def _is_hopeless(self) -> bool:
        return not self._gap and self._probes >= _PROBES_TO_GIVE_UP

    def _is_new_move(self, move: Move) -> bool:
        return self._is_new(self._moved(move))

    def _probe(self, point: Point) -> tuple[Point, bool]:
        """The margins, averaged over the backends, and whether the point splits them."""
        scores = self._hunt.scores(point, [0])
        estimate = self._margins(scores)[0] + self._first_to_mean
        if self._gap and np.abs(estimate).max() > 4 * self._gap:
            # Too far out for any backend to be across, so the others need not run.
            return estimate, False
        scores = np.vstack([scores, self._hunt.scores(point, range(1, len(self._classes)))])
        each = self._margins(scores)
        self._probes += 1
        mean = each.mean(0)
        self._gap = max(self._gap, float(np.nan_to_num(np.abs(each - mean)).max()))
        self._first_to_mean += (np.nan_to_num(mean - each[0]) - self._first_to_mean) / self._probes
        return np.nan_to_num(mean), self._hunt.splits(scores)

    def _margins(self, scores: Point) -> Point:
        return scores[:, self._classes[1:]] - scores[:, self._classes[:1]]

    def _moved(self, move: Move) -> Point:
        point = self._point.copy()
        np.add.at(point, *move)
        return self._space.quantise(point)

    def _kick(self, count: int) -> None:
        """Leave a spot that has nothing more to give."""
        rng = self._hunt.rng
        self._point = self._moved((rng.integers(len(self._point), size=count), rng.choice([-1.0, 1.0], count)))

    def _is_new(self, point: Point) -> bool:
        known = len(self._tried)
        self._tried.add(hash((point + 0.0).tobytes()))
        return len(self._tried) > known
