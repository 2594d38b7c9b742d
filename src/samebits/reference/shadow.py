"""The float64 run: every tensor of the program has a float64 shadow, and operators read the shadows."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from samebits.reference.widening import Widening, is_float, wide_dtype


class Shadow(Widening):
    """Shadows belong to storages, so that views and in-place writes alias as the program's own do."""

    def __init__(self, working: torch.dtype) -> None:
        super().__init__(working)
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.dtype, Tensor]] = WeakKeyDictionary()

    def value(self, tensor: Tensor) -> Tensor:
        return self.widen(tensor) if is_float(tensor) else tensor

    def known(self, tensor: Tensor) -> Tensor | None:
        if tensor.layout != torch.strided or (entry := self._shadows.get(tensor.untyped_storage())) is None:
            return None
        component, memory = entry
        if tensor.dtype.to_real() != component or len(memory) * component.itemsize != tensor.untyped_storage().nbytes():
            # A bit cast or a resize: only the program's own bits mean anything now.
            return None
        view = memory.view(wide_dtype(tensor.dtype)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def keep(self, tensor: Tensor, wide: Tensor, fresh: bool) -> None:
        component = tensor.dtype.to_real()
        if component == torch.float64 or tensor.layout != torch.strided or not tensor.numel():
            return
        storage = tensor.untyped_storage()
        if fresh and wide.stride() == tensor.stride() and not wide.storage_offset():
            self._shadows[storage] = component, wide.as_strided((wide.numel(),), (1,)).view(torch.float64)
            return
        if (shadow := self.known(tensor)) is None:
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            self._shadows[storage] = component, whole.view(component).double()
            shadow = self.known(tensor)
            assert shadow is not None
        shadow.copy_(wide)
