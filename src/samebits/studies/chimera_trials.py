"""The measurements of the chimera study, a few samples at a time."""

import dataclasses
import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from samebits.chimeras.plan import Method, Plan
from samebits.chimeras.pocket_analysis import DISTANCES, pockets
from samebits.chimeras.results import Pockets
from samebits.chimeras.searching import open_samples, search_testbed
from samebits.defences.noise import keyed_noise
from samebits.errors import CannotRun
from samebits.execution.starting import open_testbed
from samebits.models.model import Model
from samebits.results import Rate
from samebits.studies.journal import Journal, locked
from samebits.studies.subjects import Subjects

Figures = dict[str, Any]
"""Counts that add up over an experiment's pieces."""


@dataclass(frozen=True)
class Experiment:
    subject: str
    on: tuple[str, ...]
    label: str
    samples: int
    piece: int
    """Samples between two saves."""
    kind: Literal["search", "pockets", "noise", "survival", "accuracy"] = "search"
    method: str | Method = "lattice"
    target: str = "random"
    robust: bool = False
    needs: "Experiment | None" = None
    """The search whose chimeras, or the pockets whose magnitude, it starts from."""

    @property
    def name(self) -> str:
        return f"{self.subject} {' '.join(self.on)} {self.label}"


class Trials:
    def __init__(self, subjects: Subjects, journal: Journal, seed: int) -> None:
        self._subjects, self._journal, self._seed = subjects, journal, seed

    def make(self, experiment: Experiment, start: int, wait: bool) -> None:
        """Measure one piece, unless it is on disk or, without `wait`, another process is at it."""
        file = self._journal.file(experiment.name, start)
        if file.exists():
            return
        with locked(file, wait) as ours:
            if ours and not file.exists():
                figures, tensors = getattr(self, f"_{experiment.kind}")(experiment, start)
                self._journal.write(experiment.name, start, figures, tensors)

    def _model(self, experiment: Experiment) -> Model:
        return (
            self._subjects.model(experiment.subject, True)
            if experiment.robust
            else self._subjects.model(experiment.subject)
        )

    def _search(
        self, experiment: Experiment, start: int, model: Model | None = None
    ) -> tuple[Figures, dict[str, Tensor]]:
        images, labels = self._subjects.samples(experiment.subject)
        model, stop = model or self._model(experiment), min(start + experiment.piece, experiment.samples)
        began = time.process_time()
        with open_testbed(model, experiment.on, seed=self._seed) as testbed:
            source = open_samples(images, labels, model, None)
            found = search_testbed(
                testbed, source, Plan(experiment.method, experiment.target, seed=self._seed), start, stop
            )
        if found.problem:
            raise CannotRun(f"{experiment.name}: {found.problem}")
        figures = {
            "count": len(found.chimeras),
            "total": found.searched,
            "cpu_seconds": time.process_time() - began,
            "passes": [each.passes for each in found.chimeras],
            "differed": int(found.differed),
        }
        return figures, {f"{each.index:06}": each.input for each in found.chimeras}

    def _chimeras(self, search: Experiment, start: int, stop: int) -> list[Tensor]:
        found: dict[str, Tensor] = {}
        for first in range(start, min(stop, search.samples), search.piece):
            self.make(search, first, wait=True)
            found |= self._journal.tensors(search.name, first)
        return [found[key] for key in sorted(found) if int(key) < stop]

    def _pockets(self, experiment: Experiment, start: int) -> tuple[Figures, dict[str, Tensor]]:
        assert experiment.needs is not None
        chimeras = self._chimeras(experiment.needs, start, start + experiment.piece)
        if not chimeras:
            return {"total": 0}, {}
        found = pockets(self._model(experiment), chimeras, experiment.on, points=16, seed=self._seed).conflicts
        return {"total": found[1].total, **{str(distance): rate.count for distance, rate in found.items()}}, {}

    def _defended(self, experiment: Experiment) -> tuple[Model, int]:
        """The model behind noise of the measured magnitude, with a new key that is never stored."""
        assert experiment.needs is not None
        self.make(experiment.needs, 0, wait=True)
        (figures,) = self._journal.figures(experiment.needs.name)
        ulps = pockets_from(figures).noise_ulps
        model = self._model(experiment)
        return dataclasses.replace(model, module=keyed_noise(model.module, secrets.token_bytes(32), ulps)), ulps

    def _still_split(self, experiment: Experiment, chimeras: list[Tensor]) -> int:
        model = self._defended(experiment)[0]
        calls = [model.prepare(each[None]) for each in chimeras]
        if not calls:
            return 0
        with open_testbed(model, experiment.on) as testbed:
            given = list(testbed.calls(calls, None)[0])
            sides = [testbed.open(backend, given[0]) for backend in testbed.backends]
            return sum(len({int(side.run(call).argmax()) for side in sides}) > 1 for call in given)

    def _survival(self, experiment: Experiment, start: int) -> tuple[Figures, dict[str, Tensor]]:
        assert experiment.needs is not None and experiment.needs.needs is not None
        chimeras = self._chimeras(experiment.needs.needs, start, start + experiment.piece)
        return {"count": self._still_split(experiment, chimeras), "total": len(chimeras)}, {}

    def _noise(self, experiment: Experiment, start: int) -> tuple[Figures, dict[str, Tensor]]:
        """One search serves both attackers: one who queries this key, and one who only owns it and meets another."""
        model, ulps = self._defended(experiment)
        figures, chimeras = self._search(experiment, start, model)
        return figures | {"other_key": self._still_split(experiment, list(chimeras.values())), "ulps": [ulps]}, {}

    def _accuracy(self, experiment: Experiment, start: int) -> tuple[Figures, dict[str, Tensor]]:
        images, labels = self._subjects.samples(experiment.subject)
        if labels is None:
            return {"total": 0}, {}
        rows = slice(start, min(start + experiment.piece, experiment.samples))
        models = self._model(experiment), self._defended(experiment)[0]
        plain, noisy = (
            torch.cat([model.module(model.prepare(batch)).argmax(1) for batch in images[rows].split(32)])
            for model in models
        )
        right = {"plain": int((plain == labels[rows]).sum()), "count": int((noisy == labels[rows]).sum())}
        return right | {"total": len(plain)}, {}


def pockets_from(figures: Figures) -> Pockets:
    return Pockets({distance: Rate.of(figures.get(str(distance), 0), figures["total"]) for distance in DISTANCES})
