"""A model and the backends that a check runs it on."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from samebits import ambient
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.backends.eager import Eager
from samebits.backends.recorded import Absent, stand_in
from samebits.backends.recording import Recording
from samebits.checkpoint import Checkpoint
from samebits.cluster import connect
from samebits.defaults import TIMEOUT
from samebits.environment import environment
from samebits.errors import Crashed, UsageError
from samebits.execution.child import ChildSide
from samebits.execution.local import LocalSide, Side
from samebits.execution.own_file import on_own_file
from samebits.execution.resuming import ResumingSide, piece_name
from samebits.inputs.call import Call
from samebits.inputs.loading import batches, open_source
from samebits.inputs.protection import files_read, remember_read
from samebits.inputs.python import as_calls
from samebits.models.copying import signature_of, weights_digest
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model

Job = tuple[Call, Sequence[int] | None]
"""A call, and the sizes of those that it was joined from."""
T = TypeVar("T")


class Lineup:
    model: Model
    seed = 0
    isolate = False
    checkpoint: Checkpoint | None = None

    def __init__(self, backends: list[Backend], timeout: float) -> None:
        self.backends, self.timeout = backends, timeout
        self._children: dict[Backend, ChildSide] = {}
        self._resuming: dict[Backend, ResumingSide] = {}

    def adopt(self, model: Model) -> None:
        """Take the loaded model. If it is an ONNX file, the runtimes get that file and no export."""
        self.model = model
        bound = {backend: on_own_file(backend, model) for backend in self.backends}
        self.backends = list(bound.values())
        self._children = {bound[backend]: child for backend, child in self._children.items()}
        for backend, child in self._children.items():
            child.backend = backend

    @property
    def recordings(self) -> list[Recording]:
        return [backend.recording for backend in self.backends if backend.recording]

    @property
    def has_model(self) -> bool:
        return not isinstance(self.model.module, Absent)

    @property
    def on_cluster(self) -> bool:
        return not all(map(self.is_here, self.backends))

    def is_here(self, backend: Backend) -> bool:
        return True

    def environment(self, backend: Backend) -> dict[str, str]:
        """That of the machine on which the backend runs."""
        return environment()

    def ahead(self, items: Iterable[T], job: Callable[[T], Job], first: int | None = None) -> Iterator[T]:
        """The items, while those of the `first` few backends that run elsewhere start on the jobs of later ones."""
        return iter(items)

    def circumstances(self) -> object:
        """Work that was done under others is not resumed."""
        return self.model.name, weights_digest(self.model.module), environment(), torch.get_num_threads()

    def resumable(self, side: Side) -> Side:
        if self.checkpoint is None:
            return side
        self._resuming[side.backend] = ResumingSide(side, self.checkpoint, self.circumstances())
        return self._resuming[side.backend]

    def has_kept(self, backend: Backend, call: Call, sizes: Sequence[int] | None) -> bool:
        pieces = self._resuming[backend].pieces if backend in self._resuming else None
        return pieces is not None and piece_name(call, sizes) in pieces

    def finish(self) -> None:
        """The run is complete, and there is nothing left to resume."""
        if self.checkpoint:
            self.checkpoint.clear()

    def start_child(self, backend: Backend, source: str | None) -> None:
        self._children[backend] = ChildSide(backend, source, lambda: self.timeout)

    def open(self, backend: Backend, example: Call) -> Side:
        """A side that has compiled nothing yet, as in a new process. It replaces the last one for this backend."""
        if backend not in self._children:
            return LocalSide(backend, self.model, example)
        if not self._children[backend].alive:
            self.start_child(backend, self.model.source)
        self._children[backend].open(self.model, example)
        return self._children[backend]

    def took(self, backend: Backend, seconds: float) -> None:
        """A model that is slow in this process has not hung when it is as slow in a child."""
        if backend not in self._children:
            self.timeout = max(self.timeout, 20 * seconds)

    def only(self, backends: list[Backend]) -> "Lineup":
        """Some of the backends, with the same child processes."""
        part = copy.copy(self)
        part.backends = backends
        return part

    def check_input(self, call: Call) -> Any:
        """Run the model as given. If even that fails, no backend is to blame."""
        try:
            return LocalSide(Backend("eager", Eager, {}), self.model, call).run(call)
        except Crashed as error:
            raise UsageError(
                f"The model cannot run on {call.describe()} ({error}): give inputs of the shape and type that it takes."
            ) from error.__cause__

    def calls(self, inputs: object, limit: int | None) -> tuple[Iterator[Call], int | None]:
        """The first `limit` samples of a path or of Python inputs, and their number if it is known."""
        check_limit(limit)
        if isinstance(inputs, str | os.PathLike):
            source = open_source(inputs, self.model.needs, limit)
            return batches(source.read(), self.model.prepare, self.model.complete), source.count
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
def line_up(
    model: ModelLike | None,
    on: BackendLike | Iterable[BackendLike],
    *,
    at_least: int = 2,
    seed: int = 0,
    isolate: bool = False,
    timeout: float = TIMEOUT,
    ray: str | None = None,
    resume: Path | str | None = None,
) -> Iterator[Lineup]:
    """Load the model and start the backends. The caller's random state is untouched when the block ends."""
    backends = parse_backends(on, at_least)
    if model is None and not all(each.recording for each in backends):
        raise UsageError("There is no model: name MODEL, since only recordings can be compared without one.")
    checkpoint = None if resume is None else Checkpoint(Path(resume))
    with ExitStack() as stack:
        if ray is not None:
            from samebits.execution.remote import ClusterLineup  # It builds on this module.

            cluster = stack.enter_context(connect(ray, torch.get_num_threads()))
            lineup: Lineup = ClusterLineup(backends, timeout, cluster)
        elif placed := next((each.label for each in backends if "resource" in each.options), None):
            raise UsageError(f"{placed} asks for a resource of a Ray cluster: add --ray, or drop resource=.")
        else:
            lineup = Lineup(backends, timeout)
        lineup.checkpoint = checkpoint
        yield stack.enter_context(lined_up(lineup, model, seed, isolate))


@contextmanager
def lined_up(lineup: Lineup, model: ModelLike | None, seed: int, isolate: bool) -> Iterator[Lineup]:
    lineup.seed, lineup.isolate = seed, isolate
    source = model.source if isinstance(model, Model) else None
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else source
    remember_read(files_read([source], on=[backend.label for backend in lineup.backends]))
    try:
        for backend in (each for each in lineup.backends if lineup.is_here(each) and not each.recording):
            # The reference runs the model in this process anyway, so plain eager gains nothing in a child.
            if "isa" in backend.options or (isolate and (backend.runner is not Eager or "device" in backend.options)):
                lineup.start_child(backend, source)
        lineup.adopt(stand_in(lineup.recordings[0]) if model is None else load_model(model))
        with ambient.seeded(seed):
            yield lineup
    finally:
        lineup.close()
