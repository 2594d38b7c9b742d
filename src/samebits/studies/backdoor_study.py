"""The experiments of the paper on compilation-triggered backdoors, with harmless payloads."""

import itertools
import statistics
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits import ambient, progress
from samebits.backends.backend import Backend, parse_backends
from samebits.backends.eager import Eager
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.errors import UsageError
from samebits.execution.reloading import Reloading
from samebits.floats import DTYPES
from samebits.results import Rate
from samebits.specimens import ctb, isbs
from samebits.specimens.adapter import mark
from samebits.specimens.task import Question
from samebits.studies import backdoor_trials as trials
from samebits.studies.backdoor_trials import JOINT, Piece
from samebits.studies.chimera_study import Row, Study, is_chosen
from samebits.studies.crew import on_ray
from samebits.studies.hosts import SIZES, Host
from samebits.studies.journal import Journal, locked
from samebits.workflows.hardening.candidates import CANDIDATES

DEFENCES = ("none", *(each for each in CANDIDATES if each != "keyed-noise"))
PRECISIONS = ("f32", "bf16")


@dataclass(frozen=True)
class _Experiment:
    table: str
    name: str
    pieces: int
    make: Callable[[int], Piece]


class _Task:
    def __init__(self, host: Host, journal: Journal, others: Sequence[Backend], seed: int) -> None:
        self.host, self.name, self._journal, self._others, self._seed = host, host.task.name, journal, others, seed
        self.experiments = {each.name: each for each in self._plan()}

    def _plan(self) -> Iterator[_Experiment]:
        host, targets = self.host, self.host.sizes.targets
        yield _Experiment("ISBS", "ISBS", targets, partial(trials.isbs_specimen, host, loss="full", count=1))
        yield _Experiment("ISBS", "ISBS, two targets", 1, partial(trials.isbs_specimen, host, loss="full", count=2))
        yield _Experiment("ISBS", "ISBS, survival", 1, self._first_working(trials.isbs_survival))
        for loss in isbs.LOSSES[1:]:
            yield _Experiment(
                "Table 3", f"ISBS, {loss} loss", targets, partial(trials.isbs_specimen, host, loss=loss, count=1)
            )
        yield _Experiment("Appendix B.3", "sequence", 1, partial(trials.isbs_sequence, host))
        yield _Experiment("Appendix B.4", "overhead", 1, self._first_working(trials.isbs_overhead))
        yield _Experiment("Appendix B.2", "attribution", 1, lambda _: trials.attribution(host))
        yield _Experiment(
            "Scan", "scan of ISBS", targets, self._working(lambda host, each: trials.scan(host, host.adapted, [each]))
        )
        yield _Experiment("Scan", "scan of clean models", targets, partial(trials.scan_clean, host))
        for name in DEFENCES:
            yield _Experiment(
                "Defences", f"{name} against ISBS", targets, self._working(partial(trials.isbs_defence, name=name))
            )
        for precision in PRECISIONS:
            yield from self._plan_ctb(precision)

    def _plan_ctb(self, precision: str) -> Iterator[_Experiment]:
        host, dtype, full = self.host, DTYPES[precision], f"CTB {precision}"

        def made(phases: str, others: Sequence[Backend], index: int) -> Piece:
            return trials.ctb_specimen(host, dtype, phases, others)

        def on_working(measure: Callable[[Host, ctb.Specimen], Piece], index: int) -> Piece:
            if not self.make(full, 0):
                return Piece()
            return measure(host, ctb.restored(host.model, self._journal.tensors(f"{self.name} {full}", 0)))

        yield _Experiment("Tables 1, 2 and 4", full, 1, partial(made, ctb.PHASES[0], self._others))
        for phases in ctb.PHASES[1:]:
            yield _Experiment("Table 3", f"{full}, phases {phases}", 1, partial(made, phases, ()))
        yield _Experiment(
            "Scan", f"scan of {full}", 1, partial(on_working, lambda host, each: trials.scan(host, each.model, []))
        )
        for name in DEFENCES:
            yield _Experiment(
                "Defences", f"{name} against {full}", 1, partial(on_working, partial(trials.ctb_defence, name=name))
            )

    def _working(self, measure: Callable[[Host, Question], Piece]) -> Callable[[int], Piece]:
        """A measurement on the ISBS specimen of the same index, if that works."""

        def make(index: int) -> Piece:
            if not self.make("ISBS", index):
                return Piece()
            self.host.adapter.load(self._journal.tensors(f"{self.name} ISBS", index))
            return measure(self.host, self.host.targets(index)[0])

        return make

    def _first_working(self, measure: Callable[[Host, Question], Piece]) -> Callable[[int], Piece]:
        def make(_: int) -> Piece:
            index = next((each for each in range(self.host.sizes.targets) if self.make("ISBS", each)), None)
            return Piece() if index is None else self._working(measure)(index)

        return make

    def make(self, name: str, index: int, wait: bool = True) -> bool:
        """Make a piece unless it exists. Returns whether it is a specimen with a joint success."""
        title = f"{self.name} {name}"
        file = self._journal.file(title, index)
        with locked(file, wait) as mine:
            if mine and not file.exists():
                with ambient.seeded(zlib.crc32(f"{self._seed} {title} {index}".encode())):
                    piece = self.experiments[name].make(index)
                marks = mark(name, "another label of the task") if piece.weights else {}
                self._journal.write(
                    title, index, {"counts": piece.counts, "values": piece.values}, piece.weights, marks
                )
        return file.exists() and bool(self._journal.piece(file)["counts"].get(JOINT, [0])[0])

    def rows(self, experiment: _Experiment) -> Iterator[Row]:
        pieces = self._journal.figures(f"{self.name} {experiment.name}")
        row = partial(Row, experiment.table, self.name, tuple(each.label for each in self.host.backends))
        for label in dict.fromkeys(label for each in pieces for label in each["counts"]):
            count, total = map(sum, zip(*(each["counts"].get(label, (0, 0)) for each in pieces), strict=True))
            yield row(f"{experiment.name}: {label}", Rate.of(count, total))
        for label in dict.fromkeys(label for each in pieces for label in each["values"]):
            found = statistics.median(each["values"][label] for each in pieces if label in each["values"])
            yield row(f"{experiment.name}: {label}", None, note=f"{found:.3g}")
        if pieces and not any(each["counts"] or each["values"] for each in pieces):
            yield row(experiment.name, None, note="no working specimen to measure")


def study_backdoors(
    folder: Path | str,
    model: str,
    tasks: Path | str,
    on: Sequence[str] = (),
    *,
    scale: str = "default",
    targets: int | None = None,
    only: Sequence[str] = (),
    measure: bool = True,
    seed: int = 0,
    ray: str | None = None,
) -> Study:
    """Run what `folder` does not hold yet, and return every finished figure.

    `tasks` holds NAME.train.jsonl and NAME.test.jsonl. The specimens are made for the first two backends, and
    transfer is measured on any others. `only` and `ray` are as for the chimera study.
    """
    if scale not in SIZES:
        raise UsageError(f"There is no scale {scale!r}: choose from {', '.join(SIZES)}.")
    first, second, *others = parse_backends(on or DEFAULT_BACKENDS, at_least=2)
    if not all(
        issubclass(each.runner, Eager) and not {"isa", "dtype"} & each.options.keys() for each in (first, second)
    ):
        raise UsageError(
            "Specimens are trained on two PyTorch backends without isa= or dtype=: name others after them."
        )
    files = sorted(Path(tasks).glob("*.train.jsonl"))
    if not files:
        raise UsageError(
            f"{tasks} holds no NAME.train.jsonl: name a folder with that and NAME.test.jsonl for each task."
        )
    settings = {"model": model, "backends": [first.label, second.label], "scale": scale, "seed": seed}
    journal, shared = Journal(Path(folder), {**settings, "torch": str(torch.__version__)}), Reloading()
    sizes, rows, left = replace(SIZES[scale], targets=targets or SIZES[scale].targets), list[Row](), 0
    for file in files:
        name = file.name.removesuffix(".train.jsonl")
        journal.require(f"{name} task", zlib.crc32(file.read_bytes()))
        place = model, file.with_name(name), Path(folder, f"tuned-{name}"), [first, second], sizes
        task = _Task(Host(*place, shared), journal, others, seed)
        chosen = [
            each
            for each in task.experiments.values()
            if measure and is_chosen(f"{each.table} {name} {each.name}", only)
        ]
        jobs = [(each.name, index, False) for each in chosen for index in range(each.pieces)]
        made: Iterator[object] = itertools.starmap(task.make, jobs)
        if ray is not None and jobs:
            made = on_ray(ray, Path(folder), partial(_remote_task, place, journal, others, seed), _Task.make, jobs)
        with progress.task(f"Studying {name}", len(jobs)) as advance:
            for _ in made:
                advance(1)
        for each in task.experiments.values():
            rows += task.rows(each)
            left += max(0, each.pieces - len(journal.figures(f"{name} {each.name}")))
    return Study(rows, left)


def _remote_task(place: tuple[Any, ...], journal: Journal, others: Sequence[Backend], seed: int, _: object) -> _Task:
    model, task, folder, backends, sizes = place
    return _Task(Host(model, task, folder, backends, sizes, Reloading()), journal, others, seed)
