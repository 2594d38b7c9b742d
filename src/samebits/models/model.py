"""A model with what samebits knows about feeding it and reading its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from samebits.inputs.sample import InputSpec
from samebits.models.signature import with_signature
from samebits.models.text import Text


def _unchanged(values: Tensor) -> Tensor:
    return values


@dataclass(frozen=True, eq=False)
class Model:
    module: nn.Module
    name: str
    source: str | None = None
    """The MODEL string, from which another process can build it again."""
    preprocess: Callable[[Tensor], Tensor] = _unchanged
    """From pixels in [0, 1], samples first, to the model's argument."""
    needs: InputSpec = field(default_factory=InputSpec)
    classes: tuple[str, ...] = ()
    text: Text | None = None
    scales_pixels: bool = True
    """False for a model that takes 8-bit or 16-bit values as they are."""
    answer: str | None = None
    """Its task, as `answer=` spells it, where the model's kind settles that."""
    writer: Text | None = None
    """How a speech model writes its transcript."""
    caveat: str | None = None
    """What a comparison of this kind of model leaves out."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs", with_signature(self.needs, self.module))

    @cached_property
    def dtype(self) -> torch.dtype | None:
        return main_dtype(self.module)

    @cached_property
    def device(self) -> torch.device:
        return main_device(self.module)

    @staticmethod
    def is_pixels(batch: Tensor) -> bool:
        return batch.dtype in (torch.uint8, torch.uint16) and batch.ndim > 1

    def prepare(self, stored: Tensor) -> Tensor:
        """Turn a batch as a file stores it into what the module takes."""
        if self.is_pixels(stored) and self.scales_pixels:
            return self.from_unit(stored.float() / torch.iinfo(stored.dtype).max)
        return stored.to(self.dtype or torch.float32) if stored.is_floating_point() else stored

    def from_unit(self, pixels: Tensor) -> Tensor:
        return self.preprocess(pixels).to(self.device, self.dtype or torch.float32)


def main_dtype(module: nn.Module) -> torch.dtype | None:
    """The floating-point type that most of the weights have."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in list(module.parameters()) or module.buffers():
        if tensor.is_floating_point():
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def main_device(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in module.parameters()), torch.device("cpu"))
