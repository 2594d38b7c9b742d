"""Whole-number moves whose predicted effects cancel a residual."""

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from samebits.chimeras.domain import Point

Move = tuple[NDArray[np.intp], Point]
"""Coordinates, and what to add to each."""
_POOL = 4096
_PAIRS = 60_000
_FEW = 128
"""With fewer coordinates than this, pairs of moves have too few sums."""
_KINK = 0.003
"""How much of a move's effect is expected to be lost at the ReLU kinks that it crosses."""
_OVERLAP = 0.005
"""And how much of measured effects is lost where two moves meet the same kink."""


def stride(residual: Point, slopes: Point, down: Point, up: Point, longest: float) -> tuple[Move, bool]:
    """A rounded Newton step, on the steepest coordinates first, and whether it is predicted to suffice.

    `slopes` is (residuals, coordinates); `down` and `up` are the room that each coordinate has.
    """
    gains, distance = np.abs(slopes).max(0), np.abs(residual).max()
    if ((gains > 0) & (gains <= distance)).any():
        # One step of a steeper coordinate would overshoot the boundary.
        slopes = slopes * (gains <= distance)
    whitening = np.linalg.pinv(slopes @ slopes.T)
    direction = -(whitening @ residual) @ slopes
    room = np.where(direction > 0, up, down)
    steepness = np.abs(direction) * (room > 0)
    length = np.clip(np.ceil(2 * (direction @ direction) / max(steepness.sum(), 1e-300)), 1, longest)
    order = np.argsort(-steepness)[: np.count_nonzero(steepness)]
    amounts = np.sign(direction[order]) * np.minimum(room[order], (distance // gains[order]).clip(1, length))
    left = residual[:, None] + np.cumsum(slopes[:, order] * amounts, axis=1)
    misses = ((whitening @ left) * left).sum(0)
    if not len(order):
        return (order, amounts), False
    taken = int(misses.argmin()) + 1
    return (order[:taken], amounts[:taken]), bool(misses[taken - 1] < 0.25 * residual @ whitening @ residual)


def fine_reach(slopes: Point) -> float:
    """The residual below which a few small moves can cancel it. Among few features, a coarse one is no help."""
    gains = np.abs(slopes).max(0)
    return float(gains.max() if np.count_nonzero(gains) >= _FEW else 2 * np.median(gains[gains > 0]))


class MovePool:
    """Small single moves, to be combined a few at a time."""

    def __init__(
        self, residual: Point, slopes: Point, influence: Point, down: Point, up: Point, rng: np.random.Generator
    ) -> None:
        """`influence` is each coordinate's usual slope. One that is small now only by chance still crosses kinks."""
        live = np.flatnonzero(slopes.any(0))
        # Few features give too few sums of single steps, so each may take several.
        lengths = np.arange(1, (16 // max(1, len(live))) ** 2 + 2)
        where = np.tile(live, 2 * len(lengths))
        amounts = np.repeat(np.concatenate([lengths, -lengths]), len(live)).astype(np.float64)
        allowed = np.where(amounts > 0, up[where] >= amounts, down[where] >= -amounts)
        where, amounts = where[allowed], amounts[allowed]
        effects = slopes[:, where] * amounts
        risks = np.maximum(influence[where] * np.abs(amounts), np.abs(effects).max(0))
        if len(where) > _POOL:
            small = np.argpartition(risks, _POOL // 2)[: _POOL // 2]
            apt = np.argpartition(np.abs(effects + residual[:, None]).max(0), _POOL // 2)[: _POOL // 2]
            kept = np.union1d(small, apt)
            where, amounts, effects, risks = where[kept], amounts[kept], effects[:, kept], risks[kept]
        # The empty move lets a sum have fewer parts.
        self._where, self._amounts, self._risks = (np.append(each, 0) for each in (where, amounts, risks))
        self._effects = np.vstack([effects.T, np.zeros(len(residual))])
        self._halves = np.arange(len(self._where))[:, None]
        if len(live) < _FEW:
            self._halves = self._random_triples(rng)
        elif len(residual) > 1:
            self._halves = self._small_pairs(rng)

    def _random_triples(self, rng: np.random.Generator) -> NDArray[np.intp]:
        """Up to three moves, each of another coordinate."""
        none = len(self._where) - 1
        triples = np.sort(rng.integers(none + none // 4 + 1, size=(_PAIRS // 8, 3)).clip(max=none))
        first, second, third = np.where(triples < none, self._where[triples], [-1, -2, -3]).T
        return np.unique(triples[(first != second) & (second != third) & (first != third)], axis=0)

    def _small_pairs(self, rng: np.random.Generator) -> NDArray[np.intp]:
        """Pairs that nearly cancel each other, whose sums lie densely around zero, and all single moves."""
        from scipy.spatial import KDTree

        count = len(self._effects)
        partners = (
            KDTree(self._effects).query(-self._effects, min(count, max(2, _PAIRS // count)))[1].reshape(count, -1)
        )
        pairs = np.column_stack([np.repeat(np.arange(count), partners.shape[1]), partners.ravel()])
        pairs = pairs[(self._where[pairs[:, 0]] != self._where[pairs[:, 1]]) & (pairs[:, 0] < pairs[:, 1])]
        singles = np.column_stack([np.arange(count), np.full(count, count - 1)])
        return np.vstack([singles, pairs, rng.integers(count, size=(min(count**2, _PAIRS // 8), 2))])

    def cancelling(self, residual: Point, most: int) -> Iterator[Move]:
        """Moves whose effects sum to minus the residual, the most promising first."""
        sums = self._effects[self._halves].sum(1)
        wanted = -residual - sums
        if len(residual) == 1:
            order = np.argsort(sums[:, 0])
            partner = order[np.searchsorted((sums[order[1:], 0] + sums[order[:-1], 0]) / 2, wanted[:, 0])]
        else:
            from scipy.spatial import KDTree

            partner = KDTree(sums, balanced_tree=False, compact_nodes=False).query(wanted, eps=0.5)[1]
        risks = self._risks[self._halves].sum(1)
        misses = np.abs(sums[partner] - wanted).max(1)
        costs = misses + _KINK * (risks + risks[partner])
        for half in np.argsort(costs)[: 8 * most]:
            parts = np.concatenate([self._halves[half], self._halves[partner[half]]])
            yield self._where[parts], self._amounts[parts]


class Measured:
    """Moves that were tried, with what they really did.

    A move that crosses ReLU kinks misses its predicted effect by far more than the backends' gap. But kinks are
    mostly local to a move, so the measured effects of separate moves add up much better than predicted ones.
    """

    def __init__(self) -> None:
        self._moves: list[Move] = []
        self._effects: list[Point] = []

    def __len__(self) -> int:
        return len(self._moves)

    def add(self, move: Move, effect: Point) -> None:
        self._moves.append(move)
        self._effects.append(effect)

    def forget_touching(self, taken: Move) -> None:
        changed = set(taken[0][taken[1] != 0].tolist())
        kept = [at for at, (where, amounts) in enumerate(self._moves) if changed.isdisjoint(where[amounts != 0])]
        self._moves, self._effects = [self._moves[at] for at in kept], [self._effects[at] for at in kept]

    def cancelling(self, residual: Point, within: float) -> Iterator[Move]:
        """Up to three moves at once whose effects leave less than `within`, the most promising first."""
        effects = np.vstack([*self._effects, np.zeros(len(residual))])
        none = len(self._moves)
        groups = _groups(none)
        misses = np.abs(effects[groups].sum(1) + residual).max(1)
        sizes = np.abs(effects).max(1)[groups].sum(1)
        close = np.flatnonzero(misses < within)
        for group in groups[close[np.argsort(misses[close] + _OVERLAP * sizes[close])[:32]]]:
            where, amounts = (
                np.concatenate(each) for each in zip(*(self._moves[at] for at in group if at < none), strict=True)
            )
            if len(set(where[amounts != 0].tolist())) == np.count_nonzero(amounts):
                yield where, amounts


@cache
def _groups(count: int) -> NDArray[np.intp]:
    """Each set of one to three of `count` things, padded with `count`."""
    sets = [*itertools.combinations(range(count + 1), 3), *((at, count, count) for at in range(count))]
    return np.array(sets, np.intp).reshape(-1, 3)
