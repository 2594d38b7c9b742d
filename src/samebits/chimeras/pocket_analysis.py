"""How far around a chimera the backends go on disagreeing (section 4.6 of the chimera paper)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits import floats, progress
from samebits.backends.backend import BackendLike
from samebits.chimeras.results import Pockets
from samebits.chimeras.target import SearchTarget
from samebits.errors import CannotRun, UsageError
from samebits.execution.starting import open_testbed
from samebits.models.loading import ModelLike
from samebits.results import Rate
from samebits.tasks.table import AnswerLike

DISTANCES = (1, 10, 100, 1_000, 10_000, 100_000)


def pockets(
    model: ModelLike,
    chimeras: Iterable[Any],
    on: Iterable[BackendLike],
    *,
    points: int = 32,
    seed: int = 0,
    preprocess: Callable[[Tensor], Tensor] | None = None,
    answer: AnswerLike = "auto",
) -> Pockets:
    """Try `points` random float inputs at each distance from each chimera, given as `Chimera`s or their inputs."""
    inputs = [getattr(each, "input", each) for each in chimeras]
    if not inputs or points < 1:
        raise UsageError("Pockets lie around chimeras: give at least one, and at least one point to try.")
    with open_testbed(model, on, seed=seed) as testbed:
        if preprocess is not None:
            testbed.model = replace(testbed.model, preprocess=preprocess)
        arena = SearchTarget(testbed, inputs[0], answer)
        found = measure_pockets(arena, inputs, points, seed)
        if reason := arena.fallback():
            raise CannotRun(reason)
        return found


def measure_pockets(arena: SearchTarget, inputs: Sequence[Tensor], points: int, seed: int) -> Pockets:
    """The points lie around the model's argument, after preprocessing, which is where `keyed_noise` acts."""
    generator, counts = torch.Generator().manual_seed(seed), dict.fromkeys(DISTANCES, 0)
    with progress.task("Measuring pockets", len(inputs)) as advance:
        for stored in inputs:
            batch = arena.model.prepare(stored[None])
            arena.focus(batch)
            centre = batch.cpu().float()
            spacing = floats.input_spacing(centre)
            for distance in DISTANCES:
                for _ in range(points):
                    steps = torch.randint(-distance, distance + 1, centre.shape, generator=generator)
                    furthest = steps.abs().argmax()
                    steps.view(-1)[furthest] = distance if steps.view(-1)[furthest] >= 0 else -distance
                    point = (centre + steps * spacing).to(batch)
                    answers = {int(arena.scores(side, point).argmax()) for side in range(len(arena.sides))}
                    counts[distance] += len(answers) > 1
            advance(1)
    return Pockets({distance: Rate.of(count, points * len(inputs)) for distance, count in counts.items()})
