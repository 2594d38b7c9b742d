"""A search, one sample at a time: on Ray workers, with finished samples kept on disk, or both.

A sample's result depends only on the seed and its index, so neither changes what is found.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from samebits.archive import Reader, Stored, Writer
from samebits.chimeras.results import Chimera, Search
from samebits.chimeras.searcher import OUT_OF_TIME, Searcher, SearchJob
from samebits.cluster import WorkerPool
from samebits.environment import environment
from samebits.errors import CannotRun
from samebits.execution.remote import Blueprint, ClusterTestbed, merged_evidence, require_alike
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.inputs.sample import Sample
from samebits.results import plain


@dataclass(frozen=True)
class _Found:
    tensor: Stored | None
    text: str | None
    answers: dict[str, Any]
    change: float
    passes: int


@dataclass(frozen=True)
class _Piece:
    differed: bool
    found: _Found | None


@dataclass(frozen=True)
class _Part:
    search: Search
    bits: list[str]
    environment: dict[str, str]


class _Shift:
    """One worker's share."""

    def __init__(self, testbed: Testbed, job: SearchJob, first: Any) -> None:
        self.searcher, self._first = Searcher(testbed, job), first
        # Where every backend is on other nodes, this one's kind decides no output.
        self._environment = environment() if any(map(testbed.is_here, testbed.backends)) else {}

    def run(self, samples: list[tuple[int, Any]], budget: float | None) -> _Part:
        return _Part(self.searcher.run(self._first, samples, budget), self.searcher.bits, self._environment)


def _remote_shift(blueprint: Blueprint, job: SearchJob, first: Any, stack: ExitStack) -> _Shift:
    return _Shift(blueprint.build(stack, placing=True), job, first)


def search_piecewise(
    testbed: Testbed, job: SearchJob, first: Any, samples: Iterable[tuple[int, Any]], advance: Callable[[int], None]
) -> Search:
    start, here = time.monotonic(), _Shift(testbed, job, first)
    with ExitStack() as stack:
        pool = None
        if isinstance(testbed, ClusterTestbed):
            testbed.release()
            build = partial(_remote_shift, Blueprint.of(testbed, testbed.backends), job, first)
            pool = stack.enter_context(closing(WorkerPool(testbed.cluster, build, testbed.cluster.slots)))
            threads = testbed.cluster.threads
            logging.getLogger("samebits").info("Ray workers: %d, with OMP_NUM_THREADS=%d.", len(pool), threads)
        opened = pool.on_all(_Shift.run, [], None) if pool else [here.run([], None)]
        if failed := next((each.search for each in opened if each.search.problem != OUT_OF_TIME), None):
            return failed
        deadline = time.monotonic() + (job.plan.budget or math.inf)
        result = _gather(testbed, job, opened, samples, deadline, advance, pool or here)
    if not result.verdict and time.monotonic() < deadline:
        result = replace(result, pockets=here.searcher.pockets(first, result.chimeras))
    return replace(result, seconds=time.monotonic() - start)


def _gather(
    testbed: Testbed,
    job: SearchJob,
    opened: list[_Part],
    samples: Iterable[tuple[int, Any]],
    deadline: float,
    advance: Callable[[int], None],
    crew: WorkerPool | _Shift,
) -> Search:
    blank, settings = opened[0].search, replace(job.plan, budget=None, pockets=0, method="lattice")
    pieces = None
    if testbed.checkpoint and (circumstances := testbed.circumstances(testbed.backends)):
        pieces = testbed.checkpoint.part("the search", circumstances, blank.method, plain(settings), opened[0].bits)
    done: dict[int, Search] = {}
    latest, failure = blank, None

    def jobs() -> Iterator[tuple[list[tuple[int, Any]], float]]:
        for index, sample in samples:
            if pieces is not None and (kept := pieces.load(_name(index, sample), partial(_read, blank, index, sample))):
                done[index] = kept
                advance(1)
            elif (left := deadline - time.monotonic()) > 0:
                yield [(index, sample)], left
            else:
                return

    results = (
        crew.map(_Shift.run, jobs()) if isinstance(crew, WorkerPool) else ((job, crew.run(*job)) for job in jobs())
    )
    try:
        for (((index, sample),), _), part in results:
            require_alike(opened[0].environment, part.environment)
            latest = part.search
            if latest.problem not in (None, OUT_OF_TIME):
                failure = latest.verdict, latest.problem
                break
            if latest.searched:
                done[index] = latest
                if pieces is not None:
                    pieces.save(_name(index, sample), partial(_write, latest))
                advance(1)
    except CannotRun as error:
        failure = "inconclusive", str(error)
    verdict, problem = failure or ((None, None) if done else ("inconclusive", OUT_OF_TIME))
    return replace(
        latest,
        backends={label: each and merged_evidence([each] * len(opened)) for label, each in latest.backends.items()},
        searched=len(done),
        chimeras=[chimera for index in sorted(done) for chimera in done[index].chimeras],
        differed=any(each.differed for each in done.values()),
        verdict=verdict,
        problem=problem,
    )


def _name(index: int, sample: Any) -> str:
    parts = (*sample.values.values(), sample.label) if isinstance(sample, Sample) else (repr(sample),)
    return f"{index:06}-{Call(parts).digest[:16]}"


def _write(search: Search, writer: Writer) -> _Piece:
    if not search.chimeras:
        return _Piece(search.differed, None)
    (each,) = search.chimeras
    tensor, text = (None, each.input) if isinstance(each.input, str) else (writer.put(each.input), None)
    return _Piece(search.differed, _Found(tensor, text, each.answers, each.change, each.passes))


def _read(blank: Search, index: int, sample: Any, reader: Reader) -> Search:
    piece, chimeras = reader.parse(_Piece, reader.content), []
    if found := piece.found:
        changed = reader.get(found.tensor) if found.tensor else found.text
        original = sample.values["0"] if found.tensor else sample
        chimeras = [Chimera(index, sample.name, changed, original, found.answers, found.change, found.passes)]
    return replace(blank, chimeras=chimeras, differed=piece.differed)
