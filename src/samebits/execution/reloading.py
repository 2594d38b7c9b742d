"""Open many models of one architecture for the price of one compilation."""

from samebits.backends.backend import Backend
from samebits.backends.eager import Eager
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.model import Model


class Reloading:
    """Opening a model replaces the weights of the last one that had its structure, in that one's side."""

    def __init__(self) -> None:
        self._sides: dict[object, LocalExecutor] = {}

    def __call__(self, model: Model, backend: Backend, example: Call) -> LocalExecutor:
        state = model.module.state_dict()
        shapes = tuple((name, each.shape, each.dtype) for name, each in state.items())
        key = tuple(map(type, model.module.modules())), shapes, backend.label, repr(backend.options)
        if key in self._sides:
            self._sides[key].runner.module.load_state_dict(state)
            return self._sides[key]
        side = LocalExecutor(backend, model, example)
        # An exported graph holds its weights as constants.
        if isinstance(side.runner, Eager):
            self._sides[key] = side
        return side
