"""A backend as a plain function, for defences that stand between a caller and it."""

from collections.abc import Callable, Iterable
from typing import Any

from samebits.backends.backend import Backend, BackendLike
from samebits.errors import CannotRun, UsageError
from samebits.execution.local import LocalSide, Side
from samebits.execution.own_file import on_own_file
from samebits.inputs.call import Call
from samebits.models.model import Model

Forward = Callable[[Call], Any]


def require_real(sides: Iterable[Side]) -> None:
    for side in sides:
        if (evidence := side.evidence()) and evidence.fallback:
            raise CannotRun(f"{side.backend.label}: {evidence.fallback}")


class Serving:
    """Opens the backend on the first call. A copy or a pickle opens it again."""

    def __init__(self, model: Model, backend: BackendLike) -> None:
        self.module, self.backend = model.module, on_own_file(Backend.parse(backend), model)
        if "isa" in self.backend.options:
            raise UsageError(
                "An instruction set is fixed when a process starts: drop isa=, and set ATEN_CPU_CAPABILITY."
            )
        self._side: LocalSide | None = None

    def __call__(self, call: Call) -> Any:
        side = self._side or LocalSide(self.backend, Model(self.module, self.backend.label), call)
        output = side.run(call) if "batch" in self.backend.options else side.runner.forward(side.place(call))
        if self._side is None:
            require_real([side])
            self._side = side
        return output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_side": None}
