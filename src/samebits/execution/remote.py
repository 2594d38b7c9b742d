"""Backends on Ray workers. Only forward passes go there: the judge stays here, and sees what a local run shows it."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from samebits.backends.backend import Backend
from samebits.backends.runner import Evidence
from samebits.cluster import Cluster, WorkerPool
from samebits.environment import environment
from samebits.errors import CannotRun, UsageError, brief
from samebits.execution.executor import Executor
from samebits.execution.resuming import piece_name
from samebits.execution.testbed import Job, Testbed, started
from samebits.inputs.call import Call
from samebits.models.copying import weights_digest
from samebits.models.loading import load_model
from samebits.models.weights import Holding
from samebits.tasks.driving import Output

T = TypeVar("T")


def _needs(backend: Backend) -> list[str]:
    """The resources of the nodes that it must run on. Ray hides the GPUs from a worker that asked for none."""
    options = backend.options
    on_gpu = "device" in options and options["device"].type == "cuda"
    return [*([options["resource"]] if "resource" in options else []), *(["GPU"] if on_gpu else [])]


@dataclass(frozen=True)
class Blueprint:
    """How a worker lines the same model up again."""

    source: str | None
    content: bytes
    digest: str
    seed: int
    isolate: bool
    timeout: float

    @classmethod
    def of(cls, testbed: Testbed, backends: list[Backend]) -> "Blueprint":
        model = testbed.model
        try:
            content = cloudpickle.dumps((backends, model.preprocess if model.source else model))
        except Exception as error:
            raise UsageError(
                f"The model or a backend cannot be sent to Ray ({brief(error)}): name it as file.py:name."
            ) from None
        return cls(model.source, content, weights_digest(model.module), testbed.seed, testbed.isolate, testbed.timeout)

    def build(self, stack: ExitStack, placing: bool = False) -> Testbed:
        """With `placing`, backends that ask for a resource go on to workers of their own."""
        # The source comes first, since what was pickled may refer to the file that it names.
        loaded = load_model(self.source) if self.source else None
        backends, sent = pickle.loads(self.content)
        model = replace(loaded, preprocess=sent) if loaded else sent
        if weights_digest(model.module) != self.digest:
            raise UsageError(f"{model.name} has other weights on a Ray worker: give every node the same files.")
        if placing and any(map(_needs, backends)):
            testbed: Testbed = ClusterTestbed(backends, self.timeout, Cluster.joined(), everything=False)
        else:
            testbed = Testbed(backends, self.timeout)
        return stack.enter_context(started(testbed, model, self.seed, self.isolate))


@dataclass(frozen=True)
class _Reply:
    value: Any
    evidence: Evidence | None
    environment: dict[str, str]


class _Station:
    """The worker's half of a `RemoteExecutor`."""

    def __init__(self, blueprint: Blueprint, stack: ExitStack) -> None:
        self._testbed, self._environment = blueprint.build(stack), environment()
        self._testbed.backends[0].check_available()
        self._side: Executor | None = None
        self._opening = -1

    def ask(self, opening: int, example: Call, timeout: float, method: str | None, *args: Any) -> _Reply:
        self._testbed.timeout = timeout
        if self._side is None or opening != self._opening:
            side = self._testbed.open(self._testbed.backends[0], example)
            # What a compiler makes of a batch depends on the shapes that it saw before, so all start alike.
            if method != "run" and (method is None or args[0].digest != example.digest):
                side.observe(example)
            self._side, self._opening = side, opening
        value = getattr(self._side, method)(*args) if method else None
        return _Reply(value, self._side.evidence(), self._environment)


class RemoteExecutor:
    def __init__(self, backend: Backend, testbed: "ClusterTestbed", cluster: Cluster, size: int) -> None:
        self.backend, self._testbed, self._cluster = backend, testbed, cluster
        needs = _needs(backend)
        size = min(map(cluster.nodes_with, needs), default=size)
        blueprint = Blueprint.of(testbed, [backend])
        self.pool = WorkerPool(cluster, partial(_Station, blueprint), size if testbed.everything else 0, needs)
        self.environment: dict[str, str] | None = None
        self._evidence: dict[int, Evidence] = {}
        self._tickets: dict[str, tuple[int, Any]] = {}
        self._opening = self._turn = 0
        self._example: Any = None

    def open(self, example: Call) -> None:
        self._opening, self._example = self._opening + 1, self._cluster.ray.put(example.copy())
        self._evidence, self._tickets = {}, {}
        for worker in range(1, len(self.pool)):
            self._submit(worker, None)

    def _submit(self, worker: int, *request: Any) -> tuple[int, Any]:
        ticket = self.pool.submit(worker, _Station.ask, self._opening, self._example, self._testbed.timeout, *request)
        return worker % len(self.pool), ticket

    def _collect(self, worker: int, ticket: Any) -> Any:
        reply: _Reply = self.pool.result(ticket)
        self.environment = self.environment or reply.environment
        require_alike(self.environment, reply.environment)
        known = self._evidence.get(worker)
        # A worker that was restarted has forgotten that it fell back.
        if reply.evidence and not (known and known.fallback):
            self._evidence[worker] = reply.evidence
        return reply.value

    def expect(self, call: Call, sizes: Sequence[int] | None) -> None:
        if self._example is not None and (name := piece_name(call, sizes)) not in self._tickets:
            self._turn += 1
            self._tickets[name] = self._submit(self._turn, "observe", call.copy(), sizes)

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        started = self._tickets.pop(piece_name(call, sizes), None) if self._tickets else None
        observation: Output = self._collect(*(started or self._submit(0, "observe", call.copy(), sizes)))
        return observation

    def run(self, call: Call) -> Any:
        return self._collect(*self._submit(0, "run", call.copy()))

    def evidence(self) -> Evidence | None:
        return merged_evidence([self._evidence[worker] for worker in sorted(self._evidence)])

    def close(self) -> None:
        self.pool.close()


def require_alike(one: dict[str, str], other: dict[str, str]) -> None:
    """Or one backend's outputs would be a mixture, which depends on who happened to run what."""
    if what := next((key for key in one if one[key] != other.get(key, one[key])), None):
        raise CannotRun(
            f"The Ray workers differ in {what} ({one[what]:.60} and {other[what]:.60}): "
            "keep each backend to one kind of node with resource=."
        )


def merged_evidence(found: Sequence[Evidence]) -> Evidence | None:
    if not found:
        return None
    worst = max(found, key=lambda each: (bool(each.fallback), bool(each.lowered)))
    notes = list(dict.fromkeys(note for evidence in found for note in evidence.notes))
    return replace(
        worst, notes=notes, work=f"{worst.work} on one of {len(found)} Ray workers" if found[1:] else worst.work
    )


class ClusterTestbed(Testbed):
    def __init__(self, backends: list[Backend], timeout: float, cluster: Cluster, everything: bool = True) -> None:
        """Without `everything`, only backends that ask for a resource leave this process."""
        super().__init__(backends, timeout)
        self.cluster, self.everything = cluster, everything
        self._remote: dict[Backend, RemoteExecutor] = {}
        for backend in backends:
            for resource in _needs(backend):
                cluster.nodes_with(resource)

    def is_here(self, backend: Backend) -> bool:
        return backend.is_recording or not (self.everything or _needs(backend))

    def open(self, backend: Backend, example: Call, holding: Holding = "private") -> Executor:
        if self.is_here(backend):
            return super().open(backend, example, holding)
        away = [each for each in self.backends if not self.is_here(each)]
        share = self.cluster.slots // max(1, sum(not _needs(each) for each in away))
        # All start now, so that their imports overlap.
        for each in (each for each in away if each not in self._remote):
            self._remote[each] = RemoteExecutor(each, self, self.cluster, share)
        self._remote[backend].open(example)
        return self._remote[backend]

    def environment(self, backend: Backend) -> dict[str, str]:
        side = self._remote.get(backend)
        return (side and side.environment) or super().environment(backend)

    def ahead(self, items: Iterable[T], job: Callable[[T], Job], first: int | None = None) -> Iterator[T]:
        waiting: deque[T] = deque()
        for item in items:
            waiting.append(item)
            call, sizes = job(item)
            for backend in (each for each in self.backends[:first] if each in self._remote):
                if not self.has_kept(backend, call, sizes):
                    self._remote[backend].expect(call, sizes)
            if len(waiting) > 2 * max((len(each.pool) for each in self._remote.values()), default=0):
                yield waiting.popleft()
        yield from waiting

    def release(self) -> None:
        """Give the workers' cores back."""
        while self._remote:
            self._remote.popitem()[1].close()

    def close(self) -> None:
        self.release()
        super().close()
