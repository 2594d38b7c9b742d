"""The settings of a search, and the table of methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from samebits.chimeras.binary_search import binary_search
from samebits.chimeras.boundary_samples import boundary_samples
from samebits.chimeras.carlini_wagner import carlini_wagner
from samebits.chimeras.domain import Domain, Point
from samebits.chimeras.lattice import lattice
from samebits.chimeras.target import SampleSearch
from samebits.chimeras.tug_of_war import TugOfWar
from samebits.errors import UsageError
from samebits.tasks.table import AnswerLike, parse_task

Method = Callable[[SampleSearch], Iterator[Point]]
METHODS: dict[str, Method] = {
    "lattice": lattice,
    "tug-of-war": TugOfWar(),
    "tug-of-war-unquantised": TugOfWar(quantised=False),
    "binary-search": binary_search,
    "boundary-samples": boundary_samples,
    "carlini-wagner": carlini_wagner,
}
TARGETS = ("nearest", "random")


@dataclass(frozen=True)
class Plan:
    """How to search."""

    method: str | Method = "lattice"
    target: str = "nearest"
    domain: Domain = field(default_factory=Domain)
    answer: AnswerLike = "auto"
    passes: int | None = None
    budget: float | None = None
    seed: int = 0
    pockets: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.method, str) and self.method not in METHODS:
            raise UsageError(f"There is no search method {self.method!r}: choose from {', '.join(METHODS)}.")
        if self.target not in TARGETS:
            raise UsageError(f"There is no target {self.target!r}: choose {' or '.join(TARGETS)}.")
        if self.seed < 0 or any(not each > 0 for each in (self.passes, self.budget) if each is not None):
            raise UsageError("The seed is negative, or the passes or the budget are not above zero: correct that.")
        parse_task(self.answer)
