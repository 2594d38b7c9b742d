"""The protocol for where a backend runs: here, in a child process, on Ray, or from a recording."""

from collections.abc import Sequence
from typing import Any, Protocol

from samebits.backends.backend import Backend
from samebits.backends.runner import Evidence
from samebits.inputs.call import Call
from samebits.tasks.driving import Output


class Executor(Protocol):
    """Runs calls on one backend. It raises `CannotRun` if that cannot be set up, and `Crashed` if it fails."""

    backend: Backend

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        """Run a call from the model's initial buffers, and see what else it changes.

        `sizes` are those of the calls that it was joined from, and `samples` are its samples' indices.
        """

    def run(self, call: Call) -> Any:
        """Run a call and nothing more: buffers keep what it writes."""

    def evidence(self) -> Evidence | None:
        """None if it never ran."""

    def close(self) -> None: ...
