"""Segmentation: the answer is each pixel's class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.results import Measure
from samebits.tasks.classification import Classification, against_threshold
from samebits.tasks.task import scores


@dataclass(frozen=True)
class Segmentation(Classification):
    """Logits as (samples, classes, height, width), or with more or fewer spatial axes. One channel is a binary mask."""

    form = "masks"
    description = "each pixel's class"
    classes_last: bool = False

    @classmethod
    def parse(cls, argument: str) -> "Segmentation":
        if argument not in ("", "last"):
            raise ValueError
        return cls(bool(argument))

    @property
    def name(self) -> str:
        return "masks:last" if self.classes_last else "masks"

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        if (values := scores(outputs)).ndim < 3 or not values.is_floating_point():
            raise UsageError(
                f"Masks are scores of shape (samples, classes, height, width), and the model gives "
                f"{values.dtype} {tuple(values.shape)}: return its logits, or set another answer."
            )
        values = values if self.classes_last else values.movedim(1, -1)
        if values.shape[-1] > 1:
            return values
        # A single channel holds probabilities if no value lies outside [0, 1], and otherwise logits.
        return against_threshold(values[..., 0], 0.0 if ((values - 0.5).abs() > 0.51).any() else 0.5)

    def measures(self, first: trees.Leaves, second: trees.Leaves) -> Sequence[Measure]:
        ours, theirs = self.answers(first).flatten(1), self.answers(second).flatten(1)
        changed = ours != theirs
        overlaps = [_mean_iou(ours[row], theirs[row]) for row in changed.any(1).nonzero().flatten().tolist()]
        return [
            Measure.share("pixels changed", int(changed.sum()), changed.numel()),
            Measure("mean IoU of an image's masks", "smallest", min(overlaps, default=1.0)),
        ]


def _mean_iou(first: Tensor, second: Tensor) -> float:
    """Over the classes that either of two flat masks has."""
    classes = int(max(first.max(), second.max())) + 1
    shared = first[first == second].bincount(minlength=classes)
    either = torch.cat([first, second]).bincount(minlength=classes) - shared
    return float((shared / either)[either > 0].mean())
