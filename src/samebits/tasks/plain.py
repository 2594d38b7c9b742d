"""Answers that need no knowledge of the model: none at all, its integer outputs, or what a function says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.errors import UsageError
from samebits.tasks.driving import Batch
from samebits.tasks.task import Agreement, Task, by_sample


@dataclass(frozen=True)
class NoAnswer(Task):
    """Only the values are compared."""

    form = "none"

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        return Agreement(None)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return None


@dataclass(frozen=True)
class Integers(Task):
    """The integer and boolean outputs are the answer, and so is their length."""

    form = "integers"
    description = "the integer outputs"
    any_shape = True

    def required(self, outputs: trees.Leaves) -> list[str]:
        return [path for path, values in outputs.items() if is_integer(values)]

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        if not (paths := self.required(outputs)):
            raise UsageError("The model has no integer output: set another answer.")
        return {path: outputs[path] for path in paths}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        rows = min(batch.rows(first), batch.rows(second))
        if [values.shape for values in first.values()] != [values.shape for values in second.values()]:
            return Agreement(torch.ones(rows, dtype=torch.bool))
        gaps = [by_sample(floats.distance(*pair), rows) for pair in zip(first.values(), second.values(), strict=True)]
        return Agreement(torch.cat(gaps, 1).any(1) if gaps else None)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return None


@dataclass(frozen=True)
class CustomAnswer(Integers):
    """The answer is what the user's function makes of the model's output."""

    form = "function"
    function: Callable[[Any], Any]

    def required(self, outputs: trees.Leaves) -> list[str]:
        return []

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        if not (answers := trees.leaves(answer := self.function(structure()))):
            raise UsageError("The answer function returned nothing: return one answer for each sample.")
        one_each = isinstance(answer, list) and len(answer) == len(answers) == len(batch.samples)
        if not one_each or any(values.ndim > 1 for values in answers.values()):
            return answers
        # A list of numbers or texts, which may differ in length.
        rows = [torch.atleast_1d(values).double() for values in answers.values()]
        return {"": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.inf)}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        if first.keys() == second.keys() == {""} and first[""].ndim == second[""].ndim == 2:
            width = max(first[""].shape[1], second[""].shape[1])
            first, second = (
                {"": torch.nn.functional.pad(side[""].double(), (0, width - side[""].shape[1]), value=torch.inf)}
                for side in (first, second)
            )
        return super().compare(first, second, batch)

    def answers(self, outputs: trees.Leaves) -> Tensor:
        return torch.cat([values.reshape(len(values), -1) for values in outputs.values()], 1)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return Task.correct(self, outputs, batch) if batch.rows(outputs) > 1 or len(outputs) == 1 else None


def is_integer(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())
