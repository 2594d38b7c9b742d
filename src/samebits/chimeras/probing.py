"""Push samples to within rounding of the decision boundary, with only one backend to ask."""

import math

import torch
from torch import Tensor

from samebits import floats
from samebits.chimeras.target import SearchTarget
from samebits.execution.testbed import Testbed
from samebits.tasks.table import AnswerLike

_ULPS = 1.5
"""So a margin of one ULP or none counts. Any other backend's rounding is then about as likely to cross it as not."""


class BoundaryTarget(SearchTarget):
    """The backend against itself with its best score lowered a little, so that they part only at the boundary."""

    def __init__(self, testbed: Testbed, example: Tensor, answer: AnswerLike) -> None:
        super().__init__(testbed, example, answer)
        self.sides, self.labels = self.sides * 2, [*self.labels, "lowered"]
        self._last = torch.empty(0), torch.empty(0)

    def scores(self, index: int, batch: Tensor) -> Tensor:
        if index == 0 or not floats.same_bits(batch, self._last[0]):
            self._last = batch, super().scores(0, batch)
        scores = self._last[1].to(torch.float64, copy=True)
        if index and 0 < (size := float(scores.abs().max())) < math.inf:
            scores[scores.argmax()] -= _ULPS * floats.epsilon(self._last[1].dtype) * 2.0 ** math.floor(math.log2(size))
        return scores
