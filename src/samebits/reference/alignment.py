"""Match the items of two lists that may differ in length, in order and by rounding. An item is a row of numbers."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]
Ids = NDArray[np.int64]
UNMATCHED = -1
_WHOLE, _WINDOW = 512, 192
"""A list longer than the first is aligned in windows of the second."""
_MOST_PAIRS = 2**18


def distances(rows: Rows, known: Rows, radius: Rows) -> Rows:
    """Of shape (rows, known): the largest difference in any column, as a multiple of the known item's radius."""
    worst = np.zeros((len(rows), len(known)))
    for column in range(rows.shape[1]):
        np.maximum(worst, np.abs(rows[:, column, None] - known[:, column]) / radius[:, column], out=worst)
    return worst


def match_in_order(rows: Rows, known: Rows, radius: Rows) -> Ids:
    """For each row, the known item that it is in the best alignment that keeps both orders."""
    ids, row, item = np.full(len(rows), UNMATCHED), 0, 0
    window = _WHOLE if max(len(rows), len(known)) <= _WHOLE else _WINDOW
    while row < len(rows) and item < len(known):
        ours, theirs = slice(row, row + window), slice(item, item + window)
        last = row + window >= len(rows) and item + window >= len(known)
        if len(rows[ours]) == len(known[theirs]) and (np.abs(rows[ours] - known[theirs]) <= radius[theirs] / 4).all():
            pairs = np.arange(len(rows[ours]))[:, None].repeat(2, 1)
        else:
            pairs = _longest_chain(distances(rows[ours], known[theirs], radius[theirs]))
        # The end of a window is aligned without knowing what follows, so the next window takes it again.
        pairs = pairs if last else pairs[: (3 * len(pairs) + 3) // 4]
        ids[row + pairs[:, 0]] = item + pairs[:, 1]
        if last:
            break
        row, item = (row, item) + (pairs[-1] + 1 if len(pairs) else np.full(2, window // 2))
    return ids


def _longest_chain(apart: Rows) -> Ids:
    """Needleman and Wunsch's alignment, with no cost for a gap. Returns (row, column) pairs."""
    worth = np.where(apart <= 1, 1 / (1 + 4 * apart**2), 0)
    best = np.zeros((len(worth) + 1, worth.shape[1] + 1))
    for row, gains in enumerate(worth):
        np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + gains), out=best[row + 1, 1:])
    pairs, (row, column) = [], worth.shape
    while row and column:
        if best[row, column] == best[row - 1, column]:
            row -= 1
        elif best[row, column] == best[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            pairs.append((row, column))
    return np.array(pairs[::-1], dtype=np.int64).reshape(-1, 2)


def match_the_rest(ids: Ids, rows: Rows, known: Rows, radius: Rows, first: int, stop: int) -> None:
    """Give unmatched rows, in any order, the nearest of the known items from `first` to `stop` that are still free."""
    from scipy.optimize import linear_sum_assignment

    if not len(left := np.flatnonzero(ids == UNMATCHED)):
        return
    free = np.setdiff1d(np.arange(first, stop), ids)
    for part in np.array_split(left, 1 + len(left) * len(free) // _MOST_PAIRS):
        apart = distances(rows[part], known[free], radius[free])
        ours, theirs = linear_sum_assignment(np.where(apart <= 1, apart, 2.0))
        near = apart[ours, theirs] <= 1
        ids[part[ours[near]]] = free[theirs[near]]
        free = np.delete(free, theirs[near])


def displacements(order: Ids, size: int) -> Ids:
    """For each of `size` items, how far away in the true order the furthest item is that it changed places with."""
    moved = np.zeros(size, dtype=np.int64)
    moved[order] = np.maximum(np.maximum.accumulate(order) - order, order - np.minimum.accumulate(order[::-1])[::-1])
    return moved
