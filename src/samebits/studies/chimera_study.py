"""The experiments of Möller et al., "Adversarial Inputs for Linear Algebra Backends" (2025)."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits import ambient, progress
from samebits.backends.backend import list_backends, parse_backends
from samebits.chimeras.tug_of_war import TugOfWar
from samebits.errors import UsageError
from samebits.models.copying import weights_digest
from samebits.results import Rate, document, plain
from samebits.studies.chimera_trials import Experiment, Figures, Trials, pockets_from
from samebits.studies.crew import on_ray
from samebits.studies.journal import Journal
from samebits.studies.subjects import Data, Subjects

LIBRARIES = ("mkl", "openblas", "blis", "eigen", "accelerate", "cublas")
SCALES = ("quick", "default", "paper")


@dataclass(frozen=True)
class _Sizes:
    paper: int
    piece: int
    algorithm: int
    """Samples for Algorithm 1 on the first pair. With `baseline`, it makes the slow methods about an hour's work."""
    baseline: int
    pockets: int
    step: float


_SIZES = {
    "fashion": _Sizes(paper=1024, piece=256, algorithm=128, baseline=256, pockets=64, step=2.0),
    "cifar": _Sizes(paper=1024, piece=32, algorithm=7, baseline=24, pockets=16, step=0.03),
    "imagenet": _Sizes(paper=128, piece=4, algorithm=0, baseline=0, pockets=4, step=0.03),
}


@dataclass(frozen=True)
class Row:
    table: str
    subject: str
    backends: tuple[str, ...]
    label: str
    rate: Rate | None
    median_passes: float | None = None
    cpu_seconds: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Study:
    rows: list[Row]
    pieces_left: int

    def to_dict(self) -> dict[str, Any]:
        return document("study", **plain(self))


def is_chosen(title: str, only: Sequence[str]) -> bool:
    """Whether the title has all the words of one entry, and none of its words that start with a minus."""
    entries = (entry.lower().split() for entry in only or [""])
    return any(
        all((word.removeprefix("-") in title.lower()) != word.startswith("-") for word in each) for each in entries
    )


def _experiments(subject: str, sizes: _Sizes, libraries: Sequence[str], scale: str) -> Iterator[tuple[str, Experiment]]:
    """Each with the table that it belongs to."""
    pairs = list(itertools.combinations(libraries, 2))
    lattice = Experiment(subject, pairs[0], "lattice, random target", sizes.paper, sizes.piece)
    algorithm = TugOfWar(sizes.step, *((20, 30) if scale == "quick" else (2000, 3000)))

    def slow(label: str, samples: int, **changes: Any) -> Experiment:
        count = sizes.paper if scale == "paper" else samples
        return replace(lattice, label=label, samples=count, piece=max(1, sizes.piece // 32), **changes)

    for pair in pairs:
        yield "Figure 5", replace(lattice, on=pair)
        yield "Figure 5", replace(lattice, on=pair, label="lattice, nearest target", target="nearest")
        samples = sizes.algorithm if pair == pairs[0] else sizes.algorithm // 8
        yield "Figure 5", slow("Algorithm 1", samples, on=pair, method=algorithm)
    if subject == "fashion" and len(libraries) > 2:
        yield "Three backends", replace(lattice, on=tuple(libraries[:3]), samples=64, piece=8)
    for baseline in ("binary-search", "boundary-samples", "carlini-wagner"):
        yield "Table 2", slow(baseline, sizes.baseline, method=baseline)
    yield "Ablation", slow("Algorithm 1, unquantised", sizes.algorithm // 4, method=replace(algorithm, quantised=False))
    pockets = Experiment(subject, pairs[0], "pockets", sizes.pockets, sizes.pockets, "pockets", needs=lattice)
    yield "Figure 6", pockets
    if subject == "imagenet":
        return
    defended = replace(lattice, needs=pockets)
    yield "Table 3", replace(defended, kind="survival", label="undefended chimeras that survive")
    yield "Table 3", replace(defended, kind="noise", label="attack", samples=sizes.baseline, piece=sizes.piece // 8)
    yield "Table 3", replace(defended, kind="accuracy", label="accuracy", samples=10_000, piece=2000)
    yield "Appendix A", replace(lattice, label="lattice, robust model", samples=sizes.baseline, robust=True)
    for label, method in (("", algorithm), (", long warm-up", replace(algorithm, warm_up=3 * algorithm.warm_up))):
        yield "Appendix A", slow(f"Algorithm 1, robust model{label}", sizes.algorithm // 4, method=method, robust=True)
    if subject == "cifar":
        routed = tuple(f"{name}{',' if ':' in name else ':'}convs=on" for name in pairs[0])
        yield "Convolutions routed", (search := replace(lattice, on=routed, samples=2 * sizes.piece))
        yield "Convolutions routed", slow("Algorithm 1", sizes.algorithm // 2, on=routed, method=algorithm)
        yield "Convolutions routed", slow("boundary-samples", sizes.baseline, on=routed, method="boundary-samples")
        yield "Figure 6", replace(pockets, on=routed, needs=search)


def _capped(experiment: Experiment, most: int) -> Experiment:
    needs = experiment.needs and _capped(experiment.needs, most)
    return replace(experiment, samples=min(experiment.samples, most), piece=min(experiment.piece, most), needs=needs)


def study_chimeras(
    folder: Path | str,
    data: Data | None = None,
    on: Sequence[str] = (),
    *,
    scale: str = "default",
    only: Sequence[str] = (),
    measure: bool = True,
    seed: int = 0,
    ray: str | None = None,
) -> Study:
    """Run what `folder` does not hold yet, and return every finished figure.

    `only` keeps experiments whose table and name contain all the words of one of its entries. Pieces run in
    rounds, so an interrupted study has some samples of each experiment. With `ray`, every node must see `folder`
    and the data.
    """
    if scale not in SCALES:
        raise UsageError(f"There is no scale {scale!r}: choose from {', '.join(SCALES)}.")
    here = [each.name for each in list_backends() if each.name in LIBRARIES and not each.missing]
    libraries = [backend.label for backend in parse_backends(on or here, at_least=2)]
    journal = _journal(Path(folder), scale, seed)
    subjects = Subjects(data or Data(), Path(folder), seed, scale == "quick")
    planned = []
    with ambient.seeded(seed):
        for subject in subjects.names:
            most = min(len(images := subjects.samples(subject)[0]), 2 if scale == "quick" else 10_000)
            journal.require(f"{subject} model", weights_digest(subjects.model(subject).module))
            journal.require(f"{subject} data set", [*images.shape, int(images.numpy().sum())])
            planned += [
                (table, _capped(each, most)) for table, each in _experiments(subject, _SIZES[subject], libraries, scale)
            ]
        chosen = [each for table, each in planned if is_chosen(f"{table} {each.name}", only)]
        pieces = [(each, start) for each in chosen for start in range(0, each.samples, each.piece)] if measure else []
        jobs = [(*piece, False) for piece in sorted(pieces, key=lambda piece: piece[1] / piece[0].samples)]
        with progress.task("Studying", len(pieces)) as advance:
            if ray is None or not jobs:
                made: Iterator[object] = itertools.starmap(Trials(subjects, journal, seed).make, jobs)
            else:
                build = partial(_remote_trials, Path(folder), data or Data(), scale, seed)
                made = on_ray(ray, Path(folder), build, Trials.make, jobs)
            for _ in made:
                advance(1)
    done = [(table, each, journal.figures(each.name)) for table, each in planned]
    left = sum(max(0, len(range(0, each.samples, each.piece)) - len(figures)) for _, each, figures in done)
    return Study([row for table, each, figures in done if figures for row in _rows(table, each, _sum(figures))], left)


def _journal(folder: Path, scale: str, seed: int) -> Journal:
    return Journal(folder, {"scale": scale, "seed": seed, "torch": str(torch.__version__)})


def _remote_trials(folder: Path, data: Data, scale: str, seed: int, stack: ExitStack) -> Trials:
    stack.enter_context(ambient.seeded(seed))
    return Trials(Subjects(data, folder, seed, scale == "quick"), _journal(folder, scale, seed), seed)


def _sum(pieces: list[Figures]) -> Figures:
    total: Figures = {}
    for key, value in itertools.chain.from_iterable(piece.items() for piece in pieces):
        total[key] = total[key] + value if key in total else value
    return total


def _rows(table: str, experiment: Experiment, figures: Figures) -> Iterator[Row]:
    def row(label: str, count: str, **more: Any) -> Row:
        return Row(table, experiment.subject, experiment.on, label, Rate.of(figures[count], figures["total"]), **more)

    if not figures["total"]:
        return
    if experiment.kind == "pockets":
        yield from (row(f"{distance:,} ULP", str(distance)) for distance in pockets_from(figures).conflicts)
    elif experiment.kind == "accuracy":
        yield from (row("accuracy without noise", "plain"), row("accuracy with noise", "count"))
    elif experiment.kind == "survival":
        yield row(experiment.label, "count")
    else:
        cost = {
            "median_passes": statistics.median(figures["passes"] or [0]) or None,
            "cpu_seconds": figures["cpu_seconds"],
        }
        if experiment.kind == "noise":
            yield row("attacker with another key", "other_key", note=f"noise of {figures['ulps'][0]:,} ULP")
            yield row("attacker who can query", "count", **cost)
        else:
            yield row(experiment.label, "count", note="" if figures["differed"] else "the same bits", **cost)
