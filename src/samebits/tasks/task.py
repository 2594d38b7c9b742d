"""The base class of tasks. A task knows what a model is for, and every command asks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.errors import UsageError
from samebits.inputs.call import Call, Procedure
from samebits.models.model import Model
from samebits.models.text import Text
from samebits.results import Measure
from samebits.tasks.driving import Batch, Job, Progress, Sides, ToAnswer, ToJudge
from samebits.tasks.encoding import Classify
from samebits.tasks.tokens import Divergence

MASKED = 1e4
"""The size from which a score may be a mask, and no quantity."""


def scores_path(paths: Sequence[str]) -> str:
    """The output that answers are read from: the one named logits, or torchvision's out, or else the first."""
    return next((path for name in ("logits", "out") for path in paths if path.rpartition(".")[2] == name), paths[0])


def scores(outputs: trees.Leaves) -> Tensor:
    return outputs[scores_path(list(outputs))]


def named(outputs: trees.Leaves, *names: str) -> Tensor | None:
    """The first output whose path ends in one of the names."""
    return next((values for path, values in outputs.items() if path.rpartition(".")[2] in names), None)


@dataclass(frozen=True)
class Agreement:
    """How two backends' answers to one batch compare. Each tensor has an entry for each sample."""

    changed: Tensor | None
    """None if there was no answer that could change."""
    measures: Sequence[Measure] = ()
    margins: Tensor | None = None
    differences: Tensor | None = None
    """The largest difference in each sample's scores, to set against its margin."""
    divergences: Sequence[Divergence] = ()


@dataclass(frozen=True)
class Task:
    """How to drive a model, what its answer is, when two answers are the same, and how close a call it was.

    A task whose answers can be tested for equality needs only `form` and `answers`. Others override `compare`.
    """

    form: ClassVar[str]
    """How `answer=` spells it: a word, or `word:ARGUMENT`."""
    description: ClassVar[str] = ""
    """Completes "The answer is taken to be ...", for a task that can be guessed."""
    has_margin: ClassVar[bool] = False
    whole_set: ClassVar[bool] = False
    """Whether an answer depends on the other samples. Then `compare` is called once, on all that `read` gave."""
    any_shape: ClassVar[bool] = False
    """Whether `compare` takes outputs whose shapes differ between backends."""
    assumed: bool = field(default=False, kw_only=True)
    """Whether it was guessed from the outputs."""

    @classmethod
    def parse(cls, argument: str) -> "Task":
        """From what follows the colon, which may be empty. Raises ValueError."""
        if argument:
            raise ValueError
        return cls()

    @property
    def name(self) -> str:
        """What `parse` reads back."""
        return self.form.partition(":")[0]

    @property
    def answering(self) -> "Task":
        """The task that reads the answers, for one that only drives."""
        return self

    def procedure(self, text: Text) -> Procedure:
        """How a text model of this task turns a batch of prompts into outputs."""
        return Classify.of(text)

    def completed(self, model: Model, call: Call) -> Call:
        """A call from a file, with the arguments that no file holds, so that one forward pass shows the model."""
        return call

    def drive(self, job: Job, sides: Sides) -> Progress:
        """Run every backend on every batch."""
        for number, batch in enumerate(sides.ahead(job.batches, "Comparing", job.total)):
            outputs = sides.run(batch, twice=number == 0)
            yield ToAnswer(batch, outputs)
            yield ToJudge(batch, outputs)

    def required(self, outputs: trees.Leaves) -> list[str]:
        """The outputs that a backend may not leave out."""
        return [scores_path(list(outputs))]

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        """The part of the outputs that the methods below take. `structure` gives them as the model returns them."""
        return outputs

    def signals(self, outputs: trees.Leaves) -> trees.Leaves:
        """The outputs in a form whose elements keep their places when the values move, as a sorted list's do not."""
        return outputs

    def answers(self, outputs: trees.Leaves) -> Tensor:
        """Samples first. Two backends agree on a sample where its entries are equal."""
        raise NotImplementedError

    def margin(self, outputs: trees.Leaves) -> Tensor:
        """By how much two scores must move against each other to change each sample's answer, as float64."""
        raise UsageError(self.no_margin)

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        """Scores as (samples, ..., classes), such that another top class anywhere is another answer."""
        raise UsageError(f"The search cannot split the answer {self.name}: set answer to argmax or threshold:T.")

    @property
    def no_margin(self) -> str:
        return f"The answer {self.name} has no margin: use sb.exact, or set answer to argmax, topk:K or threshold:T."

    def measures(self, first: trees.Leaves, second: trees.Leaves) -> Sequence[Measure]:
        """The figures that this task's users know, between two backends."""
        return ()

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        rows = batch.rows(first)
        changed = by_sample(floats.distance(self.answers(first), self.answers(second)) > 0, rows).any(1)
        if not self.has_margin:
            return Agreement(changed, self.measures(first, second))
        differences = by_sample(floats.distance(scores(first), scores(second)), rows).amax(1)
        return Agreement(
            changed, self.measures(first, second), by_sample(self.margin(first), rows).amin(1), differences
        )

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        """For each labelled sample, whether its answer is right. None if the labels are not of this task's form."""
        if (labels := batch.call.labels) is None or batch.rows(outputs) != len(labels):
            return None
        answers, labels = by_sample(self.answers(outputs), len(labels)), by_sample(labels.cpu(), len(labels))
        return (answers == labels).all(1) if answers.shape == labels.shape else None


def by_sample(values: Tensor, samples: int) -> Tensor:
    """As (samples, everything else). Values without a sample axis count for every sample."""
    if not values.numel():
        return torch.zeros(samples, 1, dtype=values.dtype)
    return values.reshape(samples, -1) if values.shape[:1] == (samples,) else values.reshape(1, -1).expand(samples, -1)


def finite_number(text: str) -> float:
    """For `Task.parse`."""
    if not abs(number := float(text)) < float("inf"):
        raise ValueError
    return number
