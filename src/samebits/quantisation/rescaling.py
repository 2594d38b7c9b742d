"""Factors on a weight's input and output features, which AWQ, SmoothQuant and equalisation move between layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.quantisation.layers import QuantisedLayer

ROUNDED = 0.52
"""In steps, the furthest that rounding to nearest moves a weight, with room for a scale stored in half precision."""
_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class Rescaling:
    outputs: Tensor
    inputs: Tensor
    """Both broadcast against the weight."""

    def of(self, weight: Tensor) -> Tensor:
        return weight * self.outputs * self.inputs

    def fitting(self, source_bias: Tensor, bias: Tensor) -> "Rescaling":
        """The weight leaves open which side a common factor is on, and the bias settles it."""
        scaled = source_bias * self.outputs.flatten()
        common = _factors(scaled @ bias, scaled @ scaled)
        return Rescaling(self.outputs * common, self.inputs / common)

    def for_inputs(self, x: Tensor) -> Tensor:
        return self._for(self.inputs, x)

    def for_outputs(self, output: Tensor) -> Tensor:
        return self._for(self.outputs, output)

    @staticmethod
    def _for(factors: Tensor, values: Tensor) -> Tensor:
        """Shaped for an activation. The groups of a convolution share the factors."""
        spatial = factors.ndim - 2
        return factors.flatten().repeat(values.shape[-1 - spatial] // factors.numel()).view(-1, *[1] * spatial)


def find_rescaling(layer: QuantisedLayer, source: Tensor, output_axis: int) -> Rescaling | None:
    """The factors that take `source` to the layer's weight, if they explain far more than chance would."""
    step = layer.step.clamp(min=1e-30)
    error = (layer.weight - source).div_(step)
    if float(error.abs().max()) <= ROUNDED or not error.isfinite().all():
        return None
    plain = float(error.square().mean())
    trust = (step.median() / step).clamp(max=1e3).square()
    products, squares = layer.weight * source * trust, source.square() * trust
    if source.ndim > 2:
        products, squares = products.flatten(2).sum(2), squares.flatten(2).sum(2)
    if output_axis:
        products, squares = products.T, squares.T
    fits = []
    for on_outputs, on_inputs in ((False, True), (True, False), (True, True)):
        if on_inputs and layer.kind == "embedding":
            continue
        outputs, inputs = torch.ones(len(products)), torch.ones(products.shape[1])
        for _ in range(_ROUNDS if on_outputs and on_inputs else 1):
            inputs = _factors(outputs @ products, outputs.square() @ squares) if on_inputs else inputs
            outputs = _factors(products @ inputs, squares @ inputs.square()) if on_outputs else outputs
        shapes = [
            [-1 if axis == along else 1 for axis in range(source.ndim)] for along in (output_axis, 1 - output_axis)
        ]
        fit = Rescaling(outputs.view(shapes[0]), inputs.view(shapes[1]))
        free = on_outputs * len(outputs) + on_inputs * len(inputs)
        if 2 * free <= source.numel():
            left = float((layer.weight - fit.of(source)).div_(step).square().sum()) / (source.numel() - free)
            fits.append((left * (1.1 if on_outputs and on_inputs else 1), fit))
    least, best = min(fits, key=lambda pair: pair[0]) if fits else (plain, None)
    return best if least < 0.7 * plain and plain > 1 / 8 else None


def _factors(products: Tensor, squares: Tensor) -> Tensor:
    """Least squares, and 1 where a feature has no weight or none that survived rounding."""
    factors = products / squares
    return factors.where(factors.isfinite() & (factors > 0), 1)
