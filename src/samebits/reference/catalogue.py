"""Every item that simulated backends put in one list: how often, how far from its place and with what values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from samebits.reference.alignment import UNMATCHED, Ids, Rows, displacements, distances, match_in_order, match_the_rest
from samebits.reference.limits import ELEMENT_FACTOR, FEWEST_FOR_OVERALL, OVERALL_FACTOR
from samebits.reference.novelty import allowance, rare_below

_ITEMS_FOR_RADIUS = 256
_EXACT = 1e-300
_SELDOM, _OFTEN = 0.04, 0.34


@dataclass(frozen=True)
class Objection:
    words: str
    item: int | None = None
    final: bool = False


class Catalogue:
    """The true items come first, in their order. Those that only simulations had follow."""

    def __init__(self, truth: Rows, epsilons: Rows, keys: Ids, examples: Sequence[Rows]) -> None:
        """`epsilons` are 0 for integer columns. `keys` are the columns that identify an item.

        `examples` are those columns in a few plain runs.
        """
        self._items, self._true, self._epsilons, self._keys = truth, len(truth), epsilons, keys
        self._noise = self._typical_noise(examples)
        self._peaks = np.zeros_like(truth)
        self._squares, self._compared = np.zeros(truth.shape[1]), 0
        self._orders: list[Ids] = []
        self._plain = np.zeros(0, dtype=bool)
        self._edits = 0
        self._repeats = _repeated(truth) is not None

    @cached_property
    def _present(self) -> NDArray[np.bool_]:
        """Of shape (runs, items). It is read once all runs are in."""
        present = np.zeros((len(self._orders), len(self._items)), dtype=bool)
        for run, order in enumerate(self._orders):
            present[run, order] = True
        return present

    def _typical_noise(self, runs: Sequence[Rows]) -> Rows:
        """For each column, how far rounding moves an item, from the distance to the nearest true one."""
        found = [np.zeros(len(self._keys))]
        truth = self._items[:, self._keys]
        for rows in (rows[:_ITEMS_FOR_RADIUS] for rows in runs if len(rows) and len(truth)):
            near = truth[: 16 * _ITEMS_FOR_RADIUS]
            scale = np.broadcast_to(np.median(np.abs(near), 0) + near.std(0) + 1e-30, near.shape)
            residuals = np.abs(rows - near[distances(rows, near, scale).argmin(1)])
            # A different item is no measure of rounding.
            residuals[(residuals > 2 * np.sqrt(self._epsilons[self._keys]) * scale[0]).any(1)] = 0
            found.append(np.quantile(residuals, 0.75, axis=0))
        return np.asarray(np.median(found[1:] or found, 0))

    def _match(self, rows: Rows, gain: float) -> tuple[Ids, int]:
        """Each row's item, and how many items were added, left out or moved to make this list of the true one."""
        rows, known = rows[:, self._keys], self._items[:, self._keys]
        radius = np.maximum(12 * self._noise, 4 * self._epsilons[self._keys] * np.abs(known))
        radius = radius * max(1, abs(gain) / 2) + _EXACT
        with np.errstate(over="ignore"):
            ids = match_in_order(rows, known[: self._true], radius[: self._true])
            edits = len(rows) + self._true - 2 * int((ids != UNMATCHED).sum())
            match_the_rest(ids, rows, known, radius, 0, self._true)
            match_the_rest(ids, rows, known, radius * 2, self._true, len(known))
        return ids, edits

    def add(self, rows: Rows, gain: float) -> None:
        """Take in one run. Plain ones should come first, since a new item keeps the values that it first had."""
        ids, edits = self._match(rows, gain)
        if (new := ids == UNMATCHED).any():
            ids[new] = len(self._items) + np.arange(new.sum())
            self._items = np.concatenate([self._items, rows[new]])
            self._peaks = np.concatenate([self._peaks, np.zeros_like(rows[new])])
        moved = np.abs(rows - self._items[ids])
        self._peaks[ids] = np.maximum(self._peaks[ids], moved / abs(gain))
        if abs(gain) == 1:
            self._squares += np.square(moved[ids < self._true]).sum(0)
            self._compared += int((ids < self._true).sum())
        self._orders.append(ids)
        self._plain = np.append(self._plain, abs(gain) == 1)
        self._edits = max(self._edits, edits)
        self._repeats = self._repeats or _repeated(rows) is not None

    @property
    def lone_items(self) -> Ids:
        """For each plain run, how many items no other run had."""
        return self._lone(self._present[:, self._true :])

    def _lone(self, events: NDArray[np.bool_]) -> Ids:
        return np.asarray(events[self._plain][:, events.sum(0) == 1].sum(1))

    def _plausible(self, events: NDArray[np.bool_], last: bool) -> NDArray[np.bool_]:
        """What even strong noise seldom brings about is out of rounding's reach. Few runs must show it often."""
        strong = events[~self._plain]
        often = strong.sum(0) >= max(1, int(len(strong) * (_SELDOM if last else _OFTEN)))
        return np.asarray(events[self._plain].any(0) | often)

    def _allowed(self, events: NDArray[np.bool_]) -> int:
        """How many events of a kind may be new. `events` has a row for each run, and a column for each event."""
        rare = events[self._plain][:, events.sum(0) < rare_below(len(events))]
        return allowance(self._lone(events)) if rare.any() else 0

    def examine(self, rows: Rows, last: bool) -> tuple[Objection | None, int]:
        """What no tie explains, and how many items are new. Until the `last` look, nothing new is allowed."""
        ids, edits = self._match(rows, 1.0)
        extra, absent = self._present[:, self._true :], ~self._present[:, : self._true]
        new = np.flatnonzero(ids == UNMATCHED)
        missing = np.setdiff1d(np.flatnonzero(~self._plausible(absent, last)), ids)
        if not self._repeats and (twice := _repeated(rows)) is not None:
            return Objection("repeats an earlier item", twice, final=True), len(new)
        if len(new) and len(new) > (may_be_new := self._allowed(extra)) * last:
            words = f"is {_shown(rows[new[0]])}, which is none of the items that the model may give"
            return Objection(words + _others(len(new)), int(new[0]), final=not may_be_new), len(new)
        if len(missing) and len(missing) > (may_be_missing := self._allowed(absent)) * last:
            words = f"lacks the model's item {missing[0]}, {_shown(self._items[missing[0]])}"
            return Objection(words + _others(len(missing)), final=not may_be_missing), len(new)
        return self._wrong_values(rows, ids) or self._wrong_order(ids) or self._too_changed(ids, edits), len(new)

    def _wrong_values(self, rows: Rows, ids: Ids) -> Objection | None:
        places = np.flatnonzero(ids != UNMATCHED)
        ids = ids[places]
        if not len(ids):
            return None
        items, is_true = self._items[ids], ids < self._true
        errors, floor = np.abs(rows[places] - items), np.abs(items) * self._epsilons / 4 + _EXACT
        # An item that few runs had has no spread of its own, and its values are those of a simulation.
        usual = np.where(is_true[:, None], np.median(self._peaks[ids], 0), 2 * self._peaks.max(0))
        beyond = errors > ELEMENT_FACTOR * (np.maximum(self._peaks[ids], usual) + floor)
        if beyond.any():
            row = int(beyond.any(1).argmax())
            column = int(beyond[row].argmax())
            words = f"has {rows[places[row], column]:.9g} where float64 gives {items[row, column]:.9g}"
            return Objection(words, int(places[row]))
        if self._compared and errors[is_true].size >= FEWEST_FOR_OVERALL:
            typical = np.sqrt(self._squares / self._compared) + floor[is_true]
            scaled = np.minimum(errors[is_true], ELEMENT_FACTOR * typical) / typical
            if (overall := np.sqrt(np.square(scaled).mean())) > OVERALL_FACTOR:
                return Objection(f"has items that are off by {overall:.3g} times as much as rounding moves them")
        return None

    def _wrong_order(self, ids: Ids) -> Objection | None:
        # Items that come and go have no place of their own.
        steady = np.flatnonzero(self._present[self._plain, : self._true].all(0))
        reach = np.zeros(self._true, dtype=np.int64)
        for order, is_plain in zip(self._orders, self._plain, strict=True):
            moved = displacements(order[np.isin(order, steady)], self._true)
            reach = np.maximum(reach, moved * (3 if is_plain else 2))
        if (beyond := displacements(ids[np.isin(ids, steady)], self._true) > reach).any():
            place = int(np.isin(ids, np.flatnonzero(beyond)).argmax())
            return Objection(f"is out of order: it is the model's item {ids[place]}", place)
        return None

    def _too_changed(self, ids: Ids, edits: int) -> Objection | None:
        """Each change may be one that rounding can make, and all of them together still too many."""
        # Equal values at a threshold all fall one way, where a simulation sends about half of them.
        most = max(abs(len(order) - self._true) for order in self._orders)
        if abs(len(ids) - self._true) > 2.5 * most + 2:
            return Objection(
                f"has {len(ids):,} items for the model's {self._true:,}, and rounding changes that by {most:,}"
            )
        if edits > 2 * self._edits + 2:
            return Objection(
                f"has {edits} items added, left out or moved, where rounding changes {self._edits} at most"
            )
        return None


def _repeated(rows: Rows) -> int | None:
    """The first row that equals an earlier one."""
    seen: dict[int, int] = {}
    return next((place for place, row in enumerate(rows) if seen.setdefault(hash(row.tobytes()), place) != place), None)


def _shown(item: Rows) -> str:
    numbers = ", ".join(f"{value:.7g}" for value in item[:6]) + ", ..." * (len(item) > 6)
    return numbers if len(item) == 1 else f"({numbers})"


def _others(count: int) -> str:
    return f" ({count:,} such items)" if count > 1 else ""
