"""Run a model from the same state every time, and see what it changed."""

from torch import nn

from samebits import floats, torch_private
from samebits.inputs.call import Call
from samebits.trees import Leaves


class Buffers:
    """The buffers that a module had when it was given."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.initial = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}

    def _current(self) -> Leaves:
        """A buffer that has changed shape is a cache that the model grows itself, and is left to it."""
        return {
            name: buffer
            for name, buffer in self._module.named_buffers()
            if name in self.initial and buffer.shape == self.initial[name].shape
        }

    def restore(self) -> Leaves:
        """Put back every buffer that changed, and return the values that those had reached."""
        changed = changes(self.initial, self._current())
        for name in changed:
            torch_private.set_buffer(self._module, name, self.initial[name].clone())
        return changed


def changes(before: Leaves, after: Leaves) -> Leaves:
    return {name: value for name, value in after.items() if not floats.same_bits(before[name], value)}


def state_paths(inputs: Leaves, buffers: Leaves) -> Leaves:
    """Inputs and buffers in one namespace, under the names that reports use."""
    return {f"input {path}": each for path, each in inputs.items()} | {
        f"buffer {path}": each for path, each in buffers.items()
    }


def side_effects(given: Call, used: Call, buffers: Buffers) -> Leaves:
    """What a run on `used`, a copy of `given`, left changed. The buffers are put back."""
    return state_paths(changes(given.tensors, used.tensors), buffers.restore())
