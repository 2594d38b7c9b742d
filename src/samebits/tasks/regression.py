"""Regression: the answer is the value itself, which has changed if it moves by more than a tolerance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.results import Measure
from samebits.tasks.driving import Batch
from samebits.tasks.task import Agreement, Task, by_sample, finite_number, named, scores


@dataclass(frozen=True)
class Regression(Task):
    form = "regression:TOLERANCE"
    tolerance: float | None = None
    """In the output's units. Without one, no answer changes."""

    @classmethod
    def parse(cls, argument: str) -> "Regression":
        if argument and finite_number(argument) < 0:
            raise ValueError
        return cls(float(argument) if argument else None)

    @property
    def name(self) -> str:
        return "regression" if self.tolerance is None else f"regression:{self.tolerance}"

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        """The logits, or without those every floating-point output, as one row for each sample."""
        if (predicted := named(outputs, "logits")) is not None:
            return {"": predicted}
        heads = [values for values in outputs.values() if values.is_floating_point()] or [scores(outputs)]
        return {"": torch.cat([by_sample(values.double(), batch.rows(outputs)) for values in heads], 1)}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        gaps = by_sample(floats.distance(first[""], second[""]), batch.rows(first))
        measures = [Measure("difference in a prediction", "largest", float(gaps.max()))]
        if (targets := batch.call.labels) is not None and targets.numel() == first[""].numel():
            for side, outputs in (("first", first), ("second", second)):
                errors = floats.distance(outputs[""].flatten(), targets.cpu().flatten())
                measures.append(
                    Measure(f"{side} backend's error on the labels", "mean", float(errors.mean()), len(errors))
                )
        return Agreement(None if self.tolerance is None else (gaps > self.tolerance).any(1), measures)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        if (targets := batch.call.labels) is None or targets.numel() != outputs[""].numel():
            return None
        errors = by_sample(floats.distance(outputs[""].reshape(targets.shape), targets.cpu()), len(targets))
        return errors[:0, 0] > 0 if self.tolerance is None else (errors <= self.tolerance).all(1)
