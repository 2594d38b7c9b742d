"""The change of variables that keeps a continuous search inside the domain (Carlini and Wagner, 2017)."""

import numpy as np

from samebits.chimeras.domain import Point, Space


class Box:
    """A point is `low + (high - low) * (tanh(w) + 1) / 2`, for unbounded `w`."""

    def __init__(self, space: Space) -> None:
        self._low, self.span = space.low, space.high - space.low
        unit = (space.start - space.low) / np.maximum(self.span, 1)
        # tanh never reaches a bound, so start a quarter of a step inside it.
        inset = 0.25 / np.maximum(self.span, 1)
        self.start: Point = np.arctanh(2 * unit.clip(inset, 1 - inset) - 1)

    def point(self, w: Point) -> Point:
        return np.asarray(self._low + self.span * (np.tanh(w) + 1) / 2)

    def slope(self, w: Point) -> Point:
        return np.asarray(self.span * (1 - np.tanh(w) ** 2) / 2)
