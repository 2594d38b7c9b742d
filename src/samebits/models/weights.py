"""How a backend or the reference holds the weights: its own copy, the caller's, or a copy only while it runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from samebits import floats
from samebits.errors import UsageError
from samebits.models.copying import private_copy

Holding = Literal["private", "shared", "in turns"]
"""Under `shared`, only weights that are cast or moved are copied. Under `in turns`, they are copied for each run."""
SMALL = 2**24
"""Bytes of weights below which a copy costs less than making sure that it is not needed."""


class HeldModel:
    def __init__(
        self, module: nn.Module, holding: Holding, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> None:
        self.module = private_copy(module, dtype, device, share=holding != "private")
        pairs = zip(self.module.parameters(), module.parameters(), strict=True) if holding == "in turns" else ()
        self._lent = [
            (own, source, own.dtype, own.device)
            for own, source in pairs
            if (own.dtype, own.device) != (source.dtype, source.device)
        ]

    @contextmanager
    def loaded(self) -> Iterator[nn.Module]:
        for own, source, dtype, device in self._lent:
            if own.shape != source.shape:
                own.data = source.detach().to(device, dtype)
        try:
            yield self.module
        finally:
            for own, *_ in self._lent:
                own.data = own.new_empty(0)


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())


def copies_fit(module: nn.Module, casts: Iterable[torch.dtype]) -> bool:
    """Whether a copy in each of these precisions fits in main memory at once, with room left to run."""
    import psutil

    needed = sum(
        weight.numel() * dtype.itemsize for dtype in casts for weight in module.parameters() if weight.dtype != dtype
    )
    return bool(needed < 0.7 * psutil.virtual_memory().available)


@contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """Check that nothing in the block writes to the module's weights."""
    before = {name: floats.checksum(weight) for name, weight in module.named_parameters()}
    yield
    for name, weight in module.named_parameters():
        if floats.checksum(weight) != before[name]:
            raise UsageError(
                f"The model's weight {name} was written to while it ran, so the backends did not all run the same "
                "model: load it again, and keep what it changes in a buffer."
            )
