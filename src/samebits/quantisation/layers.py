"""A quantised layer and its quantisers, in the same terms for every file format and library."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from samebits.errors import CannotRun

Format = Literal["int8", "int4", "fp8"]
Kind = Literal["linear", "convolution", "embedding"]


@dataclass(frozen=True, eq=False)
class Quantiser:
    """Rounds an activation to `scale * (level - zero)`. Without a `scale`, it takes its range from each call."""

    lowest: float
    highest: float
    """The levels, such as 0 and 255, or a float8 type's limits."""
    scale: Tensor | None = None
    zero: Tensor | float = 0.0
    """Both broadcast against the activation."""
    symmetric: bool = False
    per_row: bool = False
    """A dynamic range is for each row of the last axis, such as a token, and not for the whole tensor."""
    float8: torch.dtype | None = None

    @property
    def is_static(self) -> bool:
        return self.scale is not None

    def __call__(self, values: Tensor) -> Tensor:
        scale, zero = (self.scale, self.zero) if self.scale is not None else self._fitted(values)
        if self.float8 is not None:
            return (values / scale).clamp(self.lowest, self.highest).to(self.float8).to(values.dtype) * scale
        return (((values / scale).round() + zero).clamp(self.lowest, self.highest) - zero) * scale

    def _fitted(self, values: Tensor) -> tuple[Tensor, Tensor | float]:
        least, most = values.detach().aminmax(dim=-1 if self.per_row else None, keepdim=self.per_row)
        least, most, tiny = least.clamp(max=0), most.clamp(min=0), torch.finfo(values.dtype).tiny
        if self.symmetric or self.float8 is not None:
            return (most.maximum(-least) * 2 / (self.highest - self.lowest)).clamp(min=tiny), self.zero
        scale = ((most - least) / (self.highest - self.lowest)).clamp(min=tiny)
        return scale, (self.lowest - least / scale).round()


@dataclass(frozen=True, eq=False)
class QuantisedLayer:
    """One layer as the artefact has it. Its tensors are float32, on the CPU."""

    name: str
    """The node or module, as the quantiser names it. The parts of a fused layer share one name."""
    kind: Kind
    format: Format
    weight: Tensor
    """Dequantised, in PyTorch's layout: (outputs, inputs, ...), or (entries, width) for an embedding."""
    step: Tensor
    """The distance between the levels around each weight. It broadcasts against `weight`."""
    bias: Tensor | None = None
    """None if the layer has none, or if the graph adds it where the reader did not look."""
    bias_step: Tensor | float = 0.0
    input: Quantiser | None = None
    output: Quantiser | None = None
    input_scale: Tensor | None = None
    """What the layer itself multiplies each input feature by before it quantises, as AWQ and SmoothQuant may."""
    shares_input: bool = False
    shares_output: bool = False
    """Whether that quantiser also serves a neighbour, and so stays when this layer alone is kept in float."""
    path: str = ""
    """The module that it seems to come from, where `name` is a node's."""


def float8_steps(levels: Tensor) -> Tensor:
    """The spacing of a float8 tensor's type at each of its values."""
    limits = torch.finfo(levels.dtype)
    return levels.float().abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps


def unknown_format(name: str) -> CannotRun:
    return CannotRun(f"it is quantised to {name}, a format that samebits does not know: use int8, int4 or float8.")
