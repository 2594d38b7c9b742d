"""The paper's second baseline, after Schlögl et al. (2021): signed gradient steps that shrink at each crossing."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from samebits.chimeras.domain import Point
from samebits.chimeras.objectives import margins
from samebits.chimeras.target import SampleSearch

_STEPS = 300


def boundary_samples(hunt: SampleSearch) -> Iterator[Point]:
    space, (own, target) = hunt.space, hunt.classes[:2]
    point, length, side, last = space.start, space.levels / 128, 0.0, space.start
    for _ in range(_STEPS):
        _, margin, slopes = hunt.gradients(point, partial(margins, [target, own]), 0)
        if np.sign(margin[0]) == -side:
            length /= 2
        side = np.sign(margin[0])
        if length < 1e-6 or not side:
            return
        point = (point - side * length * np.sign(slopes[0])).clip(space.low, space.high)
        if not np.array_equal(valid := space.quantise(point), last) and hunt.splits(hunt.scores(valid)):
            yield valid
        last = valid
