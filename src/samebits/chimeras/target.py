"""What a search method may do: ask for scores and gradients. Only `SampleSearch.confirm` makes a chimera."""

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
from samebits.chimeras.domain import Point, Space
from samebits.chimeras.objectives import Objectives
from samebits.chimeras.open_backends import OpenBackends, Spent
from samebits.chimeras.results import Chimera
from samebits.errors import CannotRun, Crashed, UsageError, brief
from samebits.execution.local import LocalExecutor
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.tasks.classification import Classification
from samebits.tasks.table import AnswerLike, margin_task


class SearchTarget(OpenBackends):
    """The backends, at batch size 1 unless they say otherwise, and an eager model for gradients."""

    def __init__(self, testbed: Testbed, example: Tensor, answer: AnswerLike) -> None:
        output = testbed.check_input(call := Call((testbed.model.prepare(example[None]),)))
        self._task = margin_task(testbed.model, answer, False, (call, output))
        decisions, self.classes = self._decisions(output).shape
        self._has_many, self._place = decisions > 1, 0
        super().__init__(testbed, call)
        if self.classes < len(self.labels):
            raise UsageError(f"{len(self.labels)} backends cannot all differ over {self.classes} classes: use fewer.")
        # Half-precision gradients are too coarse to tell pixels apart, and slow on most CPUs.
        self._guide_dtype = torch.float64 if self.model.dtype == torch.float64 else torch.float32
        self._guide = private_copy(self.model.module, self._guide_dtype).requires_grad_(False)
        self._own = {
            index: (side, side.runner)
            for index, side in enumerate(self.sides)
            if isinstance(side, LocalExecutor) and isinstance(side.runner, Eager) and side.runner.is_eager
            if "batch" not in side.backend.options
        }
        for _, runner in self._own.values():
            runner.module.requires_grad_(runner.options.get("grad", False))
        self.has_own_gradients = len(self._own) == len(self.sides)

    def _decisions(self, output: Any) -> Tensor:
        """The first sample's scores, as (decisions, classes)."""
        found = {"": output} if isinstance(output, Tensor) else trees.leaves(output)
        values = self._task.decisions(found) if found else torch.empty(0)
        unknown = self._task.assumed and type(self._task) is Classification
        if values.ndim < 2 or (unknown and values.ndim > 2) or values.shape[-1] < 2 or not values.is_floating_point():
            raise UsageError(
                f"The search needs class scores of shape (samples, classes), or scores with answer threshold:T, "
                f"and the model gives {tuple(values.shape)}: return its logits."
            )
        return values[0].reshape(-1, values.shape[-1])

    def _class_scores(self, output: Any) -> Tensor:
        if self._place >= len(decisions := self._decisions(output)):
            raise Crashed(f"it gave {len(decisions)} rows of scores, too few")
        return decisions[self._place]

    def focus(self, batch: Tensor) -> None:
        """Where a sample has many decisions, such as one for each pixel, attack the one with the smallest margin."""
        if self._has_many:
            best = self._decisions(self.output(0, Call((batch,)))).double().topk(2).values
            margins = (best[:, 0] - best[:, 1]).nan_to_num(torch.inf)
            # A perfect tie is a dead output, such as a switched-off unit.
            self._place = int(margins.masked_fill(margins == 0, torch.inf).argmin())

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
class SampleSearch:
    """The search around one sample."""

    arena: SearchTarget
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
