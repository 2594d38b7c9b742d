"""Notice that a module's weights have changed, cheaply enough to ask before every call."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits import torch_private

_READ_WHOLE = 2**20
"""Weights of up to this many bytes in all are compared in full."""
_WORDS = 64
"""Of larger weights, how many evenly spaced 8-byte words of each tensor are compared."""


class LayoutStamp:
    """A module's submodules, and the types and devices of its parameters. It leaves out what `shared_with` holds."""

    def __init__(self, module: nn.Module, shared_with: nn.Module | None = None) -> None:
        others = shared_with.modules() if shared_with is not None else ()
        known = {id(table) for part in others for table in torch_private.own_tables(part)}
        self._parameters, self._buffers, self._children = [], [], []
        for part in module.modules():
            parameters, buffers, children = torch_private.own_tables(part)
            if len(parameters) and id(parameters) not in known:
                self._parameters.append(parameters)
            if id(buffers) not in known:
                self._buffers += [(buffers, name) for name in torch_private.stored_buffers(part)]
            if len(children):
                self._children.append(children)
        self._layout = self._read_layout()

    def holds(self) -> bool:
        return self._read_layout() == self._layout

    def _read_layout(self) -> tuple[list[Any], list[Any]]:
        parts = [part for children in self._children for part in children.values()]
        return parts, [(weight.dtype, weight.device) for weight in self._weights()]

    def _weights(self) -> list[Tensor]:
        return [weight for table in self._parameters for weight in table.values() if weight is not None]


class ValueStamp(LayoutStamp):
    """Also the values in its state dict. PyTorch counts most writes, but none through `.data` or NumPy."""

    def __init__(self, module: nn.Module, shared_with: nn.Module | None = None) -> None:
        super().__init__(module, shared_with)
        # While these live, no other tensor can get the identity or the memory of one.
        self._tensors = self._state()
        self._dense = [tensor for tensor in self._tensors if _is_dense(tensor)]
        self._storages = [tensor.untyped_storage() for tensor in self._dense]
        self._marks = self._read_marks()
        whole = sum(tensor.nbytes for tensor in self._dense) <= _READ_WHOLE
        self._windows = [_window(tensor, whole) for tensor in self._dense if tensor.is_cpu and tensor.numel()]
        self._bytes = [window.tobytes() for window in self._windows]

    def holds(self) -> bool:
        # The marks come first: they show that the windows still look at live memory.
        unmoved = super().holds() and self._read_marks() == self._marks
        return unmoved and [window.tobytes() for window in self._windows] == self._bytes

    def _state(self) -> list[Tensor]:
        buffers = (table[name] for table, name in self._buffers if name in table)
        return [*self._weights(), *(buffer for buffer in buffers if buffer is not None)]

    def _read_marks(self) -> tuple[list[Any], list[Any]]:
        writes = [(id(tensor), torch_private.write_count(tensor)) for tensor in self._state()]
        return writes, [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in self._dense]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _window(tensor: Tensor, whole: bool) -> Any:
    """A live view of the tensor's memory. `Tensor.numpy` would forbid its owner to resize it ever after."""
    storage = tensor.untyped_storage()
    size = min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - tensor.data_ptr())
    memory = memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))
    if whole or size <= 8 * _WORDS:
        return np.frombuffer(memory, np.uint8)
    return np.frombuffer(memory, np.uint64, size // 8)[:: size // (8 * _WORDS)]
