"""Classification: the answer is the top class, the set of the best few, or which scores pass a threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.tasks.driving import Batch
from samebits.tasks.task import Task, by_sample, finite_number, scores


@dataclass(frozen=True)
class Classification(Task):
    """The top class. Subclasses make one such decision for each pixel, token or frame."""

    form = "argmax"
    description = "the argmax of the output"
    has_margin = True

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        return {"": scores(outputs)}

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        # PyTorch lays images out as (samples, classes, height, width), and sequences with their classes last.
        return values.movedim(1, -1) if (values := scores(outputs)).ndim > 3 else values

    def answers(self, outputs: trees.Leaves) -> Tensor:
        return self.decisions(outputs).argmax(-1)

    def margin(self, outputs: trees.Leaves) -> Tensor:
        return smallest(self._gaps(self.decisions(outputs), 1))

    def _gaps(self, decisions: Tensor, rank: int) -> Tensor:
        """Between the score of this rank and the next one."""
        best = self._best(decisions, rank + 1).values.double()
        gaps: Tensor = best[..., -2] - best[..., -1]
        return gaps

    def _best(self, decisions: Tensor, count: int) -> Any:
        if not decisions.ndim or decisions.shape[-1] < count:
            raise UsageError(
                f"An output of shape {tuple(decisions.shape)} is too small for {self.name}: set another answer."
            )
        return decisions.topk(count)


@dataclass(frozen=True)
class TopClasses(Classification):
    """The set of the best few classes, in any order."""

    form = "topk:K"
    count: int = 5

    @classmethod
    def parse(cls, argument: str) -> "TopClasses":
        if int(argument) < 1:
            raise ValueError
        return cls(int(argument))

    @property
    def name(self) -> str:
        return f"topk:{self.count}"

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        return Task.decisions(self, outputs)

    def answers(self, outputs: trees.Leaves) -> Tensor:
        best: Tensor = self._best(super().decisions(outputs), self.count).indices.sort().values
        return best

    def margin(self, outputs: trees.Leaves) -> Tensor:
        return smallest(self._gaps(super().decisions(outputs), self.count))

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        labels, answers = batch.call.labels, self.answers(outputs)
        if labels is None or answers.ndim != 2 or labels.numel() != len(answers):
            return super().correct(outputs, batch)
        return (answers == labels.cpu().view(-1, 1)).any(1)


@dataclass(frozen=True)
class Threshold(Classification):
    """Which scores are above a threshold, as in binary and multi-label classification."""

    form = "threshold:T"
    value: float = 0.0

    @classmethod
    def parse(cls, argument: str) -> "Threshold":
        return cls(finite_number(argument))

    @property
    def name(self) -> str:
        return f"threshold:{self.value}"

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        return against_threshold(scores(outputs), self.value)

    def answers(self, outputs: trees.Leaves) -> Tensor:
        return scores(outputs) > self.value

    def margin(self, outputs: trees.Leaves) -> Tensor:
        # One score alone crosses a threshold, where two classes each move half of the way.
        return smallest(2 * (scores(outputs).double() - self.value).abs())


def against_threshold(values: Tensor, threshold: float) -> Tensor:
    """Two classes for each score: the threshold, and the score."""
    return torch.stack([torch.full_like(values, threshold), values], -1)


def smallest(margins: Tensor) -> Tensor:
    """Each sample's smallest margin. NaN stays NaN."""
    return by_sample(margins, len(margins) if margins.ndim else 1).amin(1)
