"""Give samples to a hunt, on backends that stay open from one to the next."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from samebits import floats, trees
from samebits.chimeras.open_backends import OpenBackends, Spent
from samebits.chimeras.plan import Plan
from samebits.chimeras.pocket_analysis import measure_pockets
from samebits.chimeras.results import Chimera, Pockets, Search
from samebits.chimeras.target import SearchTarget
from samebits.errors import CannotRun, Crashed
from samebits.execution.testbed import Testbed

OUT_OF_TIME = "the time budget ran out on the first sample: raise it."


@dataclass(frozen=True)
class SearchJob:
    """How to search one kind of sample. It holds no backend, so that it can be sent to a worker."""

    plan: Plan
    open_target: Callable[[Testbed, Any], Any]
    hunt: Callable[[Any, int, Any, float], Chimera | None]
    """From the arena, a sample's index, the sample and a deadline."""


class Searcher:
    def __init__(self, testbed: Testbed, job: SearchJob) -> None:
        self.testbed, self._job = testbed, job
        self._arena: OpenBackends | None = None
        self.bits: list[str] = []
        """A digest of what the backends gave for the first sample."""

    def _open(self, first: Any) -> OpenBackends:
        if self._arena is None:
            self._arena = self._job.open_target(self.testbed, first)
            self.bits = [floats.digest(each) for each in trees.leaves(self._arena.warm_up()).values()]
        return self._arena

    def pockets(self, first: Any, chimeras: list[Chimera]) -> Pockets | None:
        plan = self._job.plan
        if not (chimeras and plan.pockets > 0 and isinstance(arena := self._open(first), SearchTarget)):
            return None
        return measure_pockets(arena, [each.input for each in chimeras[: plan.pockets]], 16, plan.seed)

    def run(
        self,
        first: Any,
        samples: Iterable[tuple[int, Any]],
        budget: float | None,
        advance: Callable[[int], None] = lambda amount: None,
        pockets: bool = False,
    ) -> Search:
        """`first` is the whole search's first sample, which the backends compile for."""
        start, chimeras, searched = time.monotonic(), [], 0
        verdict: Literal["fault", "inconclusive"] | None = None
        problem = measured = None
        try:
            arena = self._open(first)
            # Compiling a large model can take longer than the whole budget, so the clock starts after it.
            deadline = time.monotonic() + (budget or math.inf)
            for index, sample in () if arena.fallback() else samples:
                try:
                    chimera = self._job.hunt(arena, index, sample, deadline)
                except Spent:
                    chimera = None
                    if time.monotonic() > deadline:
                        break
                chimeras += [chimera] if chimera else []
                searched += 1
                advance(1)
                if time.monotonic() > deadline:
                    break
            if pockets and time.monotonic() < deadline:
                measured = self.pockets(first, chimeras)
            problem = arena.fallback() or (None if searched else OUT_OF_TIME)
            verdict = "inconclusive" if problem else None
        except CannotRun as error:
            verdict, problem = "inconclusive", str(error)
        except Crashed as error:
            culprit = self._arena.labels[self._arena.current] if self._arena else "a backend"
            verdict, problem = "fault", f"{culprit} has a crash while running: {error}."
        evidence = {side.backend.label: side.evidence() for side in self._arena.sides} if self._arena else {}
        method, model = self._job.plan.method, self.testbed.model
        return Search(
            model.name,
            method if isinstance(method, str) else getattr(method, "__name__", str(method)),
            self._job.plan.target,
            {backend.label: evidence.get(backend.label) for backend in self.testbed.backends},
            searched,
            0,
            chimeras,
            bool(self._arena and self._arena.differed),
            time.monotonic() - start,
            verdict,
            problem,
            model.classes,
            measured,
        )
