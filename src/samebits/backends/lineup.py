"""A model and the backends that a check runs it on."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits import ambient
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.backends.child import ChildSide
from samebits.backends.eager import Eager
from samebits.backends.side import LocalSide, Side
from samebits.errors import Crashed, UsageError
from samebits.inputs.call import Call
from samebits.inputs.loading import BATCH, batches, open_source
from samebits.inputs.python import as_calls
from samebits.models.copying import signature_of
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model

TIMEOUT = 120.0


class Lineup:
    model: Model

    def __init__(self, backends: list[Backend], timeout: float) -> None:
        self.backends, self.timeout = backends, timeout
        self._children: dict[Backend, ChildSide] = {}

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
            source = open_source(Path(inputs), self.model.needs, limit)
            return batches(source.read(), self.model.prepare, BATCH), source.count
        return _first(as_calls(inputs, signature_of(self.model.module)), limit), None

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
    model: ModelLike,
    on: BackendLike | Iterable[BackendLike],
    *,
    at_least: int = 2,
    seed: int = 0,
    isolate: bool = False,
    timeout: float = TIMEOUT,
) -> Iterator[Lineup]:
    """Load the model and start the backends. The caller's random state is untouched when the block ends."""
    lineup = Lineup(parse_backends(on, at_least), timeout)
    source = model.source if isinstance(model, Model) else None
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else source
    try:
        for backend in lineup.backends:
            # The reference runs the model in this process anyway, so plain eager gains nothing in a child.
            if "isa" in backend.options or (isolate and (backend.runner is not Eager or "device" in backend.options)):
                lineup.start_child(backend, source)
        lineup.model = load_model(model)
        with ambient.seeded(seed):
            yield lineup
    finally:
        lineup.close()
