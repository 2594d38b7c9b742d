"""The sign of an eigenvector is arbitrary, but it is one sign for the whole vector, and for what is made from it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from samebits import floats
from samebits.reference.novelty import Unexplained
from samebits.reference.spread import Spread
from samebits.trees import Leaves

_MOST_RUNS = 62
"""Each run is one bit of an int64."""


def first_split(spreads: Mapping[str, Spread], observed: Leaves, runs: Iterable[Leaves]) -> Unexplained | None:
    """An element that is negated without others that every simulation negated along with it."""
    paths = [path for path, spread in spreads.items() if not spread.exact and observed[path].shape == spread.shape]
    if not paths:
        return None

    def joined(outputs: Leaves) -> Tensor:
        return torch.cat([floats.real(outputs[path]).double().flatten() for path in paths])

    truth, got = joined({path: spreads[path].truth for path in paths}), joined(observed)
    pattern, mirrored = torch.zeros(len(truth), dtype=torch.long), _same_size(got, truth)
    whole = (run for run in runs if all(path in run and run[path].shape == spreads[path].shape for path in paths))
    for bit, values in zip(range(_MOST_RUNS), map(joined, whole), strict=False):
        mirrored &= _same_size(values, truth)
        pattern |= (values * truth < 0).long() << bit
    places = (mirrored & (pattern != 0)).nonzero()[:, 0]
    groups, negated = pattern[places].unique(return_inverse=True)[1], (got * truth < 0)[places]
    share = groups.bincount(negated.double()) / groups.bincount()
    odd_ones = places[negated != (share[groups] > 0.5)]
    if not len(odd_ones):
        return None
    place = int(odd_ones[0])
    for path in paths:
        if place < spreads[path].truth.numel():
            break
        place -= spreads[path].truth.numel()
    return Unexplained(path, spreads[path].position(place), "has a sign that does not fit the rest of its vector")


def _same_size(values: Tensor, truth: Tensor) -> Tensor:
    return (values.abs() - truth.abs()).abs() < truth.abs() / 100
