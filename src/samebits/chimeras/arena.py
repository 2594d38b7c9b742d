"""What a search method may do: ask for scores and gradients. Only `Hunt.confirm` makes a chimera."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits import ambient, floats, trees
from samebits.backends.eager import Eager
from samebits.chimeras.bench import Bench, Spent
from samebits.chimeras.domain import Point, Space
from samebits.chimeras.objectives import Objectives
from samebits.chimeras.results import Chimera
from samebits.errors import CannotRun, Crashed, UsageError, brief
from samebits.execution.lineup import Lineup
from samebits.execution.local import LocalSide
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.tasks import answers
from samebits.tasks.answers import Answer


class Arena(Bench):
    """The backends, at batch size 1 unless they say otherwise, and an eager model for gradients."""

    def __init__(self, lineup: Lineup, example: Tensor, answer: Answer) -> None:
        self._answer, call = answer, Call((lineup.model.prepare(example[None]),))
        self.classes = len(self._class_scores(lineup.check_input(call)))
        super().__init__(lineup, call)
        if self.classes < len(self.labels):
            raise UsageError(f"{len(self.labels)} backends cannot all differ over {self.classes} classes: use fewer.")
        # Half-precision gradients are too coarse to tell pixels apart, and slow on most CPUs.
        self._guide_dtype = torch.float64 if self.model.dtype == torch.float64 else torch.float32
        self._guide = private_copy(self.model.module, self._guide_dtype).requires_grad_(False)
        self._own = {
            index: (side, side.runner)
            for index, side in enumerate(self.sides)
            if isinstance(side, LocalSide) and isinstance(side.runner, Eager) and side.runner.is_eager
            if "batch" not in side.backend.options
        }
        for _, runner in self._own.values():
            runner.module.requires_grad_(runner.options.get("grad", False))
        self.has_own_gradients = len(self._own) == len(self.sides)

    def _class_scores(self, output: Any) -> Tensor:
        found = {"": output} if isinstance(output, Tensor) else trees.leaves(output)
        values = answers.scores(found) if found else torch.empty(0)
        if self._answer.kind == "threshold" and values.ndim and values[0].numel() == 1:
            return torch.cat([values.new_full((1,), self._answer.value), values[0].reshape(1)])
        if (
            self._answer.kind == "threshold"
            or values.ndim != 2
            or values.shape[1] < 2
            or not values.is_floating_point()
        ):
            raise UsageError(
                f"The search needs class scores of shape (samples, classes), or one score with answer threshold:T, "
                f"and the model gives {tuple(values.shape)}: return its logits."
            )
        return values[0]

    def scores(self, index: int, batch: Tensor) -> Tensor:
        """One backend's class scores for a batch of one."""
        scores = self._class_scores(self.output(index, Call((batch,))))
        if len(scores) != self.classes:
            raise Crashed(f"it gave {len(scores)} scores for {self.classes} classes")
        return scores

    def differentiable(
        self, index: int | None
    ) -> tuple[Callable[[Tensor], Tensor], Callable[[], AbstractContextManager[Any]]]:
        """A function to class scores, and the context for it and its backward pass.

        A backend in this process that is eager PyTorch underneath gives its own; all others share the guide's.
        """
        if index is not None and index in self._own:
            side, runner = self._own[index]
            return lambda batch: self._class_scores(runner.module(*side.place(Call((batch,))).args)), runner.running
        return lambda batch: self._class_scores(self._guide(batch.to(self._guide_dtype))), ambient.uncompiled


@dataclass
class Hunt:
    """The search around one sample."""

    arena: Arena
    index: int
    name: str
    space: Space
    classes: Sequence[int]
    """One for each backend: the classes to bring level."""
    rng: np.random.Generator
    others: Callable[[], Iterator[Tensor]]
    """Other samples of the same shape."""
    most_passes: float
    deadline: float
    passes: int = 0

    def _spend(self, passes: int) -> None:
        if self.passes >= self.most_passes or time.monotonic() > self.deadline:
            raise Spent
        self.passes += passes

    def scores(self, point: Point, backends: Sequence[int] | None = None) -> Point:
        """Class scores at a point, as float64 (backends, classes)."""
        asked = range(len(self.arena.sides)) if backends is None else backends
        self._spend(len(asked))
        batch = self.space.feed(torch.from_numpy(point))
        return np.stack([self.arena.scores(index, batch).double().numpy() for index in asked])

    def gradients(self, point: Point, objectives: Objectives, backend: int | None = None) -> tuple[Point, Point, Point]:
        """Class scores, the objectives' values, and their gradients as (objectives, coordinates)."""
        self._spend(1)
        function, context = self.arena.differentiable(backend)
        with torch.enable_grad():
            coordinates = torch.from_numpy(point).requires_grad_()
            batch = self.space.feed(coordinates)
            leaf = batch.detach().requires_grad_()
            try:
                with context(), torch.enable_grad():
                    # The copy is for models that work in place on their input.
                    output = function(leaf.clone())
                    scores = output.double().numpy(force=True)
                    values, weights = objectives(scores)
                    pulls = [torch.from_numpy(each).to(output) for each in weights]
                    slopes = [torch.autograd.grad(output, leaf, each, retain_graph=True)[0] for each in pulls]
                rows = [torch.autograd.grad(batch, coordinates, each, retain_graph=True)[0].numpy() for each in slopes]
            except RuntimeError as error:
                raise CannotRun(
                    f"The search needs the model's gradients ({brief(error)}): give its differentiable PyTorch form."
                ) from None
        self.passes += len(rows)
        gradients = np.stack(rows)
        return scores, values, np.where(np.isfinite(gradients), gradients, 0)

    def splits(self, scores: Point) -> bool:
        """Whether every backend has an answer of its own."""
        self.arena.differed |= bool((scores != scores[0]).any())
        return len(set(scores.argmax(1))) == len(scores) and not np.isnan(scores).any()

    def confirm(self, point: Point) -> Chimera | None:
        """Run a candidate again, twice, on every backend, from the very values that would be saved."""
        space, arena = self.space, self.arena
        if not np.array_equal(point, space.quantise(point)):
            return None
        stored = space.stored(point)
        batch = arena.model.prepare(stored[None])
        runs = [[arena.scores(index, batch) for index in range(len(arena.sides))] for _ in range(2)]
        first, second = (np.stack([each.double().numpy() for each in run]) for run in runs)
        if not (self.splits(first) and self.splits(second) and (first.argmax(1) == second.argmax(1)).all()):
            return None
        change = float(floats.distance(stored, space.sample).max())
        given = dict(zip(arena.labels, first.argmax(1).tolist(), strict=True))
        return Chimera(self.index, self.name, stored, space.sample, given, change, self.passes)
