"""The paper's third baseline: the smallest adversarial change in L2 (Carlini and Wagner, 2017), rounded."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from samebits.chimeras.box import Box
from samebits.chimeras.domain import Point
from samebits.chimeras.objectives import Slopes, margins
from samebits.chimeras.target import SampleSearch

_CONSTANTS = 5
_STEPS = 100
_RATE = 0.05


def carlini_wagner(hunt: SampleSearch) -> Iterator[Point]:
    low, high, constant = 0.0, math.inf, 1.0
    for _ in range(_CONSTANTS):
        best = _smallest_change(hunt, constant)
        if best is not None and hunt.splits(hunt.scores(valid := hunt.space.quantise(best))):
            yield valid
        low, high = (constant, high) if best is None else (low, constant)
        constant = constant * 10 if high == math.inf else (low + high) / 2


def _smallest_change(hunt: SampleSearch, constant: float) -> Point | None:
    box, target = Box(hunt.space), hunt.classes[1]

    def shortfall(scores: Point) -> Slopes:
        rival = np.where(np.arange(len(scores)) == target, -np.inf, scores).argmax()
        return margins([target, int(rival)], scores)

    variable = torch.from_numpy(box.start.copy())
    optimiser, best, smallest = torch.optim.Adam([variable], _RATE), None, math.inf
    for _ in range(_STEPS):
        point = box.point(w := variable.numpy())
        _, behind, slopes = hunt.gradients(point, shortfall, 0)
        change = point / max(1.0, hunt.space.levels)
        if behind[0] <= 0 and change @ change < smallest:
            best, smallest = point, float(change @ change)
        slope = 2 * change / max(1.0, hunt.space.levels) + constant * slopes[0] * (behind[0] > 0)
        variable.grad = torch.from_numpy(np.asarray(slope * box.slope(w)))
        optimiser.step()
    return best
