"""A backend as a plain function, for defences that stand between a caller and it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient
from samebits.backends.backend import Backend, BackendLike
from samebits.errors import CannotRun, UsageError
from samebits.execution.executor import Executor
from samebits.execution.local import LocalExecutor
from samebits.execution.own_file import on_own_file
from samebits.inputs.call import Call
from samebits.models.model import Model

Forward = Callable[[Call], Any]


def require_real(sides: Iterable[Executor]) -> None:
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
        self._side: LocalExecutor | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether it runs the user's own file or function, which the model's weights do not reach."""
        return self.backend.runner.is_foreign(self.backend.options)

    def load(self, module: nn.Module) -> None:
        """Serve these weights from the next call on."""
        self.module, self._side = module, None

    def open(self, example: Call) -> LocalExecutor:
        if self._side is None:
            with torch.inference_mode(False):
                self._side = LocalExecutor(self.backend, Model(self.module, self.backend.label), example)
        return self._side

    def __call__(self, call: Call) -> Any:
        # Inference mode selects other kernels than those that were validated.
        grad = torch.is_grad_enabled()
        with ambient.LOCK, torch.inference_mode(False), torch.set_grad_enabled(grad):
            call = Call(tuple(map(_ordinary, call.args)), {key: _ordinary(value) for key, value in call.kwargs.items()})
            side = self.open(call)
            output = side.run(call) if "batch" in self.backend.options else side.runner.forward(side.place(call))
            try:
                require_real([side])
            except CannotRun:
                # A backend remembers that it fell back, so the next call gets a new one.
                self._side = None
                raise
        return output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_side": None}


def _ordinary(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
