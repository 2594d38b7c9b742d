"""A model and the backends that a check runs it on."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from samebits import ambient
from samebits.backends.backend import Backend
from samebits.backends.eager import Eager
from samebits.checkpoint import Checkpoint
from samebits.environment import environment
from samebits.errors import Crashed, UsageError, printable
from samebits.execution.child import ChildExecutor
from samebits.execution.executor import Executor
from samebits.execution.identity import backend_identity, model_identity
from samebits.execution.local import LocalExecutor
from samebits.execution.own_file import on_own_file
from samebits.execution.resuming import ResumingExecutor, piece_name
from samebits.inputs.call import Call
from samebits.inputs.loading import batches, open_source
from samebits.inputs.protection import files_read, remember_read
from samebits.inputs.python import as_calls
from samebits.models.copying import signature_of
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.models.weights import Holding
from samebits.tasks.table import own_task

Job = tuple[Call, Sequence[int] | None]
"""A call, and the sizes of those that it was joined from."""
T = TypeVar("T")


class Testbed:
    """A loaded model, and the means to open each backend on it."""

    __test__ = False
    model: Model
    seed = 0
    isolate = False
    checkpoint: Checkpoint | None = None

    def __init__(self, backends: list[Backend], timeout: float) -> None:
        self.backends, self.timeout = backends, timeout
        self._children: dict[Backend, ChildExecutor] = {}
        self._resuming: dict[Backend, ResumingExecutor] = {}
        self.unresumed: list[str] = []
        """Why some work cannot be resumed."""

    def adopt(self, model: Model) -> None:
        """Take the loaded model. If it is an ONNX file, the runtimes get that file and no export."""
        self.model = model
        self.rebind({backend: on_own_file(backend, model) for backend in self.backends})

    def rebind(self, changed: Mapping[Backend, Backend]) -> None:
        """Put other backends in the place of some, before they are opened. They keep their child processes."""
        bound = {backend: changed.get(backend, backend) for backend in (*self.backends, *self._children)}
        self.backends = [bound[backend] for backend in self.backends]
        self._children = {bound[backend]: child for backend, child in self._children.items()}
        for backend, child in self._children.items():
            child.backend = backend

    @property
    def on_cluster(self) -> bool:
        return not all(map(self.is_here, self.backends))

    def is_here(self, backend: Backend) -> bool:
        return True

    def is_in_child(self, backend: Backend) -> bool:
        return backend in self._children

    def environment(self, backend: Backend) -> dict[str, str]:
        """That of the machine on which the backend runs."""
        return environment()

    def ahead(self, items: Iterable[T], job: Callable[[T], Job], first: int | None = None) -> Iterator[T]:
        """The items, while those of the `first` few backends that run elsewhere start on the jobs of later ones."""
        return iter(items)

    def circumstances(self, backends: Sequence[Backend]) -> object | None:
        """What an interrupted run must share with this one for its work to be reused. None if that cannot be told."""
        identities = [model_identity(self.model), *map(backend_identity, backends)]
        if None not in identities:
            return identities, environment(), torch.get_num_threads()
        unknown = [self.model.name, *(backend.label for backend in backends)][identities.index(None)]
        note = f"The work of {unknown} is not resumed, as nothing shows whether a function still does the same."
        if note not in self.unresumed:
            self.unresumed.append(note)
            logging.getLogger("samebits").warning("%s", printable(note))
        return None

    def resumable(self, side: Executor) -> Executor:
        if self.checkpoint is None or (circumstances := self.circumstances([side.backend])) is None:
            return side
        self._resuming[side.backend] = ResumingExecutor(side, self.checkpoint, circumstances)
        return self._resuming[side.backend]

    def has_kept(self, backend: Backend, call: Call, sizes: Sequence[int] | None) -> bool:
        pieces = self._resuming[backend].pieces if backend in self._resuming else None
        return pieces is not None and piece_name(call, sizes) in pieces

    def finish(self) -> None:
        """The run is complete, and there is nothing left to resume."""
        if self.checkpoint:
            self.checkpoint.clear()

    def start_child(self, backend: Backend, source: str | None) -> None:
        self._children[backend] = ChildExecutor(backend, source, lambda: self.timeout)

    def open(self, backend: Backend, example: Call, holding: Holding = "private") -> Executor:
        """A side that has compiled nothing yet, as in a new process. It replaces the last one for this backend."""
        if backend not in self._children:
            return LocalExecutor(backend, self.model, example, holding=holding)
        if not self._children[backend].alive:
            self.start_child(backend, self.model.source)
        self._children[backend].open(self.model, example)
        return self._children[backend]

    def took(self, backend: Backend, seconds: float) -> None:
        """A model that is slow in this process has not hung when it is as slow in a child."""
        if backend not in self._children:
            self.timeout = max(self.timeout, 20 * seconds)

    def only(self, backends: list[Backend]) -> "Testbed":
        """Some of the backends, with the same child processes."""
        part = copy.copy(self)
        part.backends = backends
        return part

    def check_input(self, call: Call, holding: Holding = "private") -> Any:
        """Run the model as given. If even that fails, no backend is to blame."""
        try:
            return LocalExecutor(Backend("eager", Eager, {}), self.model, call, holding=holding).run(call)
        except Crashed as error:
            raise UsageError(
                f"The model cannot run on {call.describe()} ({error}): give inputs of the shape and type that it takes."
            ) from error.__cause__

    def calls(self, inputs: object, limit: int | None, completed: bool = True) -> tuple[Iterator[Call], int | None]:
        """The first `limit` samples of a path or of Python inputs, and their number if it is known.

        With `completed`, a file's calls get the arguments that no file holds, such as a sound's transcript.
        """
        check_limit(limit)
        if isinstance(inputs, str | os.PathLike):
            source = open_source(inputs, self.model.needs, limit)
            calls, task = batches(source.read(), self.model.prepare), own_task(self.model)
            return (task.completed(self.model, call) if completed else call for call in calls), source.count
        return _first(as_calls(inputs, signature_of(self.model.module), self.model.needs.parameters), limit), None

    def close(self) -> None:
        for child in self._children.values():
            child.close()


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise UsageError(f"A limit of {limit} leaves no samples: give 1 or more.")


def _first(calls: Iterator[Call], limit: int | None) -> Iterator[Call]:
    seen = 0
    for call in calls:
        yield call if limit is None or seen + call.samples <= limit else call.take(slice(limit - seen))
        seen += call.samples
        if limit is not None and seen >= limit:
            return
    if not seen:
        raise UsageError("The inputs hold no calls: give at least one.")


@contextmanager
def started(testbed: Testbed, model: ModelLike, seed: int, isolate: bool) -> Iterator[Testbed]:
    testbed.seed, testbed.isolate = seed, isolate
    source = model.source if isinstance(model, Model) else None
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else source
    remember_read(files_read([source], on=[backend.label for backend in testbed.backends]))
    try:
        for backend in (each for each in testbed.backends if testbed.is_here(each) and not each.is_recording):
            # The reference runs the model in this process anyway, so plain eager gains nothing in a child.
            if "isa" in backend.options or (isolate and (backend.runner is not Eager or "device" in backend.options)):
                testbed.start_child(backend, source)
        testbed.adopt(load_model(model))
        with ambient.seeded(seed):
            yield testbed
    finally:
        testbed.close()
