"""Find the outputs that are lists of items, whose length or order rounding can change, and judge them as such.

Outputs that change together, such as boxes and their scores, are one list: an item is a row across all of them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from samebits import floats
from samebits.reference.alignment import Ids, Rows
from samebits.reference.catalogue import Catalogue
from samebits.reference.novelty import Unexplained, allowance
from samebits.reference.spread import Spread, changed_axes
from samebits.trees import Leaves

_MOST_KEYS = 16
_MOST_RANKINGS, _MOST_RANKED_ITEMS = 64, 4096
"""Of one output. The rest are judged element by element."""
_EXAMPLES = 5
_FILLERS = {0.0, -1.0}
_HUGE = 1e100

Runs = Callable[[], Iterator[tuple[Leaves, float]]]
"""Yields the outputs of each simulated backend and the gain of its noise, the plain ones first."""


@dataclass(frozen=True)
class ItemList:
    axes: dict[str, int]
    """The outputs that it spans, and the axis of each that runs over its items."""
    line: tuple[int, ...] = ()
    """The leading indices, where the outputs hold one list for each."""
    padding: tuple[float, ...] = ()
    """The row that fills a list up to a fixed length, and is no item."""

    def rows(self, outputs: Leaves) -> Rows:
        parts = [floats.real(outputs[path])[self.line].movedim(axis, 0) for path, axis in self.axes.items()]
        table = torch.cat([part.reshape(len(part), math.prod(part.shape[1:])).double() for part in parts], 1)
        rows = table.nan_to_num(2 * _HUGE, _HUGE, -_HUGE).numpy()
        if self.padding:
            return rows[: np.flatnonzero((rows != self.padding).any(1)).max(initial=-1) + 1]
        return rows

    def columns(self, spreads: Mapping[str, Spread]) -> tuple[Rows, Ids]:
        """Each column's epsilon, and the columns that identify an item: a box does, and its mask need not."""
        shapes = {path: list(spreads[path].truth.shape[len(self.line) :]) for path in self.axes}
        widths = [math.prod(shapes[path][:axis] + shapes[path][axis + 1 :]) for path, axis in self.axes.items()]
        epsilons = np.repeat([spreads[path].epsilon for path in self.axes], widths)
        keys = np.flatnonzero(np.repeat(widths, widths) <= _MOST_KEYS)
        return epsilons, keys if len(keys) else np.arange(0, len(epsilons), max(1, len(epsilons) // _MOST_KEYS))


def of_varying_length(spreads: Mapping[str, Spread]) -> list[ItemList]:
    together: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for path, spread in spreads.items():
        if len(spread.varying_axes) == 1:
            (axis,) = spread.varying_axes
            together[spread.truth.shape[axis], *(shape[axis] for shape in spread.shapes)][path] = axis
    return [ItemList(axes) for axes in together.values()]


def ranked(
    spreads: Mapping[str, Spread], observed: Leaves, rankings: set[tuple[int, ...]], samples: int
) -> Iterator[list[ItemList]]:
    """Lists of a fixed length that a sort, top-k or suppression made, where they differ from the true ones."""
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for path, spread in spreads.items():
        shape = tuple(spread.truth.shape)
        axis = _ranked_axis(shape, rankings, samples)
        if (
            axis is not None
            and not spread.varying_axes
            and observed[path].shape == spread.shape
            and spread.moving.any()
        ):
            together[shape[: axis + 1]].append(path)
    for shape, paths in together.items():
        masks = (spreads[path].stepped(observed[path]).reshape(*shape[:-1], -1).any(-1) for path in paths)
        lines = torch.stack(list(masks)).any(0).nonzero()[: min(_MOST_RANKINGS, _MOST_RANKED_ITEMS // shape[-1])]
        truth, lists = {path: spreads[path].truth for path in paths}, []
        for line in lines.tolist() if shape[-1] > 1 else []:
            found = ItemList(dict.fromkeys(paths, 0), tuple(line))
            rows = found.rows(truth)
            if (rows[-1] == rows[-2]).all() and set(rows[-1]) <= _FILLERS:
                found = replace(found, padding=tuple(rows[-1]))
                rows = found.rows(truth)
            # A ranking names nothing twice. Values that repeat are separate choices, such as each pixel's class.
            if len(rows) and len(np.unique(rows, axis=0)) == len(rows):
                lists.append(found)
        if lists:
            yield lists


def _ranked_axis(shape: tuple[int, ...], rankings: set[tuple[int, ...]], samples: int) -> int | None:
    axis = max((len(made) - 1 for made in rankings if _is_cut_from(shape[: len(made)], made)), default=None)
    one_sample_at_a_time = any(len(made) == 1 for made in rankings) and len(shape) > 1 and shape[0] == samples
    return 1 if one_sample_at_a_time and not axis else axis


def _is_cut_from(shape: tuple[int, ...], ranking: tuple[int, ...]) -> bool:
    return len(shape) == len(ranking) and shape[:-1] == ranking[:-1] and shape[-1] <= ranking[-1]


def examine(
    lists: Sequence[ItemList], spreads: Mapping[str, Spread], observed: Leaves, runs: Runs, last: bool
) -> Unexplained | None:
    """Judge lists that span the same outputs."""
    axes = lists[0].axes
    first = next(iter(axes))
    for path, axis in axes.items():
        if changed_axes(observed[path].shape, spreads[path].shape) - {axis}:
            return Unexplained(path, kind="shape", final=True)
        if not lists[0].line and (length := observed[path].shape[axis]) != observed[first].shape[axes[first]]:
            words = f"has {length} items, and output {first} has {observed[first].shape[axes[first]]}"
            return Unexplained(path, words=words, kind="shape", final=True)
    new, lone = 0, []
    for found, catalogue in zip(lists, _catalogues(lists, spreads, runs), strict=True):
        objection, count = catalogue.examine(found.rows(observed), last)
        if objection:
            words = (
                objection.words if objection.item is None else f"has an item {objection.item} that {objection.words}"
            )
            return Unexplained(first, found.line, words, final=objection.final)
        new += count
        lone.append(catalogue.lone_items)
    if new and new > allowance(np.sum(lone, 0)):
        return Unexplained(first, words=f"has {new:,} items that the model never gave")
    return None


def _catalogues(lists: Sequence[ItemList], spreads: Mapping[str, Spread], runs: Runs) -> list[Catalogue]:
    """One run is held at a time, since an item may be as large as a mask."""
    truth, (epsilons, keys) = {path: spread.truth for path, spread in spreads.items()}, lists[0].columns(spreads)

    def whole() -> Iterator[tuple[Leaves, float]]:
        return (run for run in runs() if lists[0].axes.keys() <= run[0].keys())

    examples = [[found.rows(outputs)[:, keys] for found in lists] for outputs, _ in islice(whole(), _EXAMPLES)]
    catalogues = [
        Catalogue(found.rows(truth), epsilons, keys, [run[place] for run in examples])
        for place, found in enumerate(lists)
    ]
    for outputs, gain in whole():
        for found, catalogue in zip(lists, catalogues, strict=True):
            catalogue.add(found.rows(outputs), gain)
    return catalogues
