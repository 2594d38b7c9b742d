"""Find the outputs that are lists of items, whose length or order rounding can change, and judge them as such.

Outputs that change together, such as boxes and their scores, are one list: an item is a row across all of them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from samebits import floats
from samebits.reference.alignment import Ids, Rows
from samebits.reference.catalogue import Catalogue
from samebits.reference.novelty import Unexplained, allowance
from samebits.reference.spread import Spread, changed_axes
from samebits.trees import Leaves

_MOST_KEYS = 16
_MOST_RANKINGS = 64
"""Of one output. Any further ones are judged element by element."""
_HUGE = 1e100

Runs = Sequence[tuple[Leaves, float]]
"""The outputs of each simulated backend, and the gain of its noise."""


@dataclass(frozen=True)
class ItemList:
    axes: dict[str, int]
    """The outputs that it spans, and the axis of each that runs over its items."""
    line: tuple[int, ...] = ()
    """The leading indices, where the outputs hold one list for each."""

    def rows(self, outputs: Leaves) -> Rows:
        parts = [floats.real(outputs[path])[self.line].movedim(axis, 0) for path, axis in self.axes.items()]
        table = torch.cat([part.reshape(len(part), math.prod(part.shape[1:])).double() for part in parts], 1)
        return table.nan_to_num(2 * _HUGE, _HUGE, -_HUGE).numpy()

    def columns(self, spreads: Mapping[str, Spread]) -> tuple[Rows, Ids]:
        """Each column's epsilon, and the columns that identify an item: a box does, and its mask need not."""
        shapes = {path: list(spreads[path].truth.shape[len(self.line) :]) for path in self.axes}
        widths = [math.prod(shapes[path][:axis] + shapes[path][axis + 1 :]) for path, axis in self.axes.items()]
        epsilons = np.repeat([spreads[path].epsilon for path in self.axes], widths)
        keys = np.flatnonzero(np.repeat(widths, widths) <= _MOST_KEYS)
        return epsilons, keys if len(keys) else np.arange(0, len(epsilons), max(1, len(epsilons) // _MOST_KEYS))


def of_varying_length(spreads: Mapping[str, Spread], runs: Runs) -> list[ItemList]:
    together: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for path, spread in spreads.items():
        if len(spread.varying_axes) == 1:
            (axis,) = spread.varying_axes
            together[spread.truth.shape[axis], *(outputs[path].shape[axis] for outputs, _ in runs)][path] = axis
    return [ItemList(axes) for axes in together.values()]


def ranked(spreads: Mapping[str, Spread], observed: Leaves, rankings: set[tuple[int, ...]]) -> Iterator[list[ItemList]]:
    """Lists of a fixed length that a sort or top-k made, where the observed ones differ from the true ones."""
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for path, spread in spreads.items():
        shape = tuple(spread.truth.shape)
        axes = [len(made) - 1 for made in rankings if _is_cut_from(shape[: len(made)], made)]
        if axes and not spread.varying_axes and observed[path].shape == spread.shape and spread.moving.any():
            together[shape[: max(axes) + 1]].append(path)
    for shape, paths in together.items():
        masks = (spreads[path].stepped(observed[path]).reshape(*shape[:-1], -1).any(-1) for path in paths)
        lines = torch.stack(list(masks)).any(0).nonzero()[:_MOST_RANKINGS].tolist()
        lists = [ItemList(dict.fromkeys(paths, 0), tuple(line)) for line in lines]
        truth = {path: spreads[path].truth for path in paths}
        # A ranking names nothing twice. Values that repeat are separate choices, such as each pixel's class.
        if lists := [found for found in lists if 1 < shape[-1] == len(np.unique(found.rows(truth), axis=0))]:
            yield lists


def _is_cut_from(shape: tuple[int, ...], ranking: tuple[int, ...]) -> bool:
    return len(shape) == len(ranking) and shape[:-1] == ranking[:-1] and shape[-1] <= ranking[-1]


def examine(
    lists: Sequence[ItemList], spreads: Mapping[str, Spread], observed: Leaves, runs: Runs, last: bool
) -> Unexplained | None:
    """Judge lists that span the same outputs."""
    axes, truth = lists[0].axes, {path: spread.truth for path, spread in spreads.items()}
    first = next(iter(axes))
    for path, axis in axes.items():
        if changed_axes(observed[path].shape, spreads[path].shape) - {axis}:
            return Unexplained(path, kind="shape", final=True)
        if not lists[0].line and (length := observed[path].shape[axis]) != observed[first].shape[axes[first]]:
            words = f"has {length} items, and output {first} has {observed[first].shape[axes[first]]}"
            return Unexplained(path, words=words, kind="shape", final=True)
    new, lone = 0, []
    for found in lists:
        simulated = [(found.rows(outputs), gain) for outputs, gain in runs]
        catalogue = Catalogue(found.rows(truth), simulated, *found.columns(spreads))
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
