"""Functions of one sample's class scores, with their slopes. In NumPy they cost a tenth of what autograd takes."""

from collections.abc import Callable, Sequence

import numpy as np

from samebits.chimeras.domain import Point

Slopes = tuple[Point, Point]
"""Values as (objectives,), and their derivatives by the scores as (objectives, classes)."""
Objectives = Callable[[Point], Slopes]


def margins(classes: Sequence[int], scores: Point) -> Slopes:
    """How far each later class is above the first."""
    weights = np.zeros((len(classes) - 1, len(scores)))
    weights[:, classes[0]] = -1
    weights[range(len(weights)), classes[1:]] = 1
    return scores[list(classes[1:])] - scores[classes[0]], weights


def cross_entropy(classes: Sequence[int], scores: Point) -> Slopes:
    """Against an even split between the classes, less its lowest possible value."""
    shifted = scores - scores.max()
    total = np.exp(shifted).sum()
    weights = np.exp(shifted) / total
    weights[list(classes)] -= 1 / len(classes)
    return np.array([np.log(total / len(classes)) - shifted[list(classes)].mean()]), weights[None]
