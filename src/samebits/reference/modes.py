"""Judge integers, and floats that jump, by the values that simulated backends gave the same element."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from samebits import floats
from samebits.reference.novelty import allowance, rare_below

_MOST_VALUES = 2**21
"""Simulated values held at once. A larger output is represented by evenly spaced elements."""
_FEWEST_FOR_A_CLOUD = 24

Runs = Callable[[], Iterable[tuple[Tensor, bool]]]
"""Yields one output of each simulated backend, and whether its noise was plain."""


def unseen(observed: Tensor, places: Tensor, radius: Tensor, runs: Runs) -> Tensor:
    """Those of the flat `places` where no simulation came within `radius` of the observed value."""
    for values, _ in runs():
        far = _gap(values.flatten()[places], observed.flatten()[places]) > radius.flatten()[places]
        if not len(places := places[far]):
            break
    return places


def first_unexplained(
    observed: Tensor, truth: Tensor, new: Tensor, moving: Tensor, radius: Tensor, runs: Runs, count: int
) -> int | None:
    """The flat place of a new value, unless simulations have as many new values themselves.

    `new` holds the places of the values that none of the `count` simulations gave, and `moving` those of every
    element that one of them made jump.
    """
    sample = _spaced(moving, _MOST_VALUES // count)
    places = torch.cat([sample, _spaced(new, _MOST_VALUES // count)]).unique()
    gathered = [(values.flatten()[places], is_plain) for values, is_plain in runs()]
    plain = torch.tensor([*(is_plain for _, is_plain in gathered), False])
    table = torch.stack([*(values.to(truth.dtype) for values, _ in gathered), truth.flatten()[places]], 1)
    reach, got = radius.flatten()[places], observed.flatten()[places].to(truth.dtype)
    if truth.is_floating_point():
        table, got = table.nan_to_num(), got.nan_to_num()
        reach = reach.maximum(_cloud(table[:, plain]))
    sightings, kinds = _sightings(table, reach)
    is_new = torch.isin(places, new) & (_gap(table, got[:, None]).amin(1) > reach)
    rare = sightings < rare_below(count)
    # One rare rival is a near tie. It takes two to suggest that there are more.
    if (closed := is_new & ~(rare.any(1) & (kinds > 2))).any():
        return int(places[closed][0])
    counted = torch.isin(places, sample)
    is_new, unique, rare = is_new & counted, (sightings == 1) & counted[:, None], rare & counted[:, None]
    most = max(allowance(unique[:, plain].sum(0).numpy()), 2 * int(rare.sum(0).max()))
    if not truth.is_floating_point() and is_new.sum() > most:
        return int(places[is_new][0])
    # One new choice can change every value of its sample, so samples are counted too.
    rows = places // math.prod(truth.shape[1:])
    by_row = torch.zeros(int(rows.max()) + 1, len(plain), dtype=torch.long).index_add_(0, rows, unique.long()) > 0
    voters = by_row[:, :-1] if truth.is_floating_point() else by_row[:, plain]
    return int(places[is_new][0]) if len(rows[is_new].unique()) > allowance(voters.sum(0).numpy()) else None


def _gap(first: Tensor, second: Tensor) -> Tensor:
    """Integers are compared as they are, since float64 cannot hold them all."""
    return floats.distance(first, second) if first.is_floating_point() else (first != second).double()


def _spaced(places: Tensor, most: int) -> Tensor:
    return places[:: max(1, math.ceil(len(places) / most))]


def _cloud(values: Tensor) -> Tensor:
    """For each row, about 8 standard deviations if its values scatter, and next to nothing if they repeat."""
    if values.shape[1] < 2:
        return torch.zeros(len(values), dtype=torch.float64)
    return values.sort().values.diff().median(1).values * 4 * max(values.shape[1], _FEWEST_FOR_A_CLOUD)


def _sightings(table: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """How many values of its row lie near each value, itself included, and how many distinct ones each row has."""
    ordered, order = (table if table.is_floating_point() else table.long()).sort()
    starts = _gap(ordered[:, 1:], ordered[:, :-1]) > reach[:, None]
    modes = torch.cat([torch.zeros_like(order[:, :1]), starts.cumsum(1)], 1)
    sizes = torch.zeros_like(modes).scatter_add_(1, modes, torch.ones_like(modes)).gather(1, modes)
    return torch.empty_like(sizes).scatter_(1, order, sizes), modes[:, -1] + 1
