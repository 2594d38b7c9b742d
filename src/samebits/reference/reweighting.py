"""The float64 run with every stored number rounded another way, as when a converter folds or casts the weights."""

from typing import Any

import torch

from samebits import floats
from samebits.reference.shadow import Shadow
from samebits.reference.widening import Operation


class Reweighted(Shadow):
    def __init__(self, working: torch.dtype, seed: int) -> None:
        super().__init__(working)
        self._generator = torch.Generator().manual_seed(seed)

    def compute(self, operation: Operation, values: list[Any], dtype: torch.dtype) -> list[Any]:
        values = list(values)
        for place in set(operation.floats) - set(operation.written):
            stored = values[place]
            if self.known(operation.flat[place]) is None and stored.is_floating_point():
                noise = torch.rand(stored.shape, generator=self._generator, device="cpu").to(stored.device) - 0.5
                # Whole numbers are masks, counts and defaults, which every format holds.
                values[place] = stored + stored * noise * floats.epsilon(self.working) * (stored != stored.round())
        return super().compute(operation, values, dtype)
