"""Learn a hand-written quantised layer's weight, bias and input quantiser by running it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits.quantisation.layers import Format, Kind, QuantisedLayer, Quantiser, float8_steps
from samebits.quantisation.module_layers import as_stored, deviation, float_layer
from samebits.quantisation.module_libraries import kind_of, plain

Run = Callable[[Tensor], Tensor]
_IMPULSE = 256.0
"""Large, so that subtracting the bias loses nothing in half precision."""
_FAR = 2.0**14
_FLOAT8 = torch.float8_e4m3fn
_DYNAMIC = [
    quantiser
    for per_row in (False, True)
    for quantiser in (
        Quantiser(-127, 127, symmetric=True, per_row=per_row),
        Quantiser(-128, 127, symmetric=True, per_row=per_row),
        Quantiser(0, 255, per_row=per_row),
        Quantiser(0, 127, per_row=per_row),
        Quantiser(-448, 448, per_row=per_row, float8=_FLOAT8),
    )
]


def probe_layer(name: str, part: nn.Module, source: Any, format: Format, dtype: torch.dtype) -> QuantisedLayer | None:
    """`part` stands where the model has `source`, and takes `dtype`. None if no such layer explains what it does."""
    kind, weight = kind_of(source), as_stored(source, plain(source.weight))
    device = next((tensor.device for tensor in (*part.parameters(), *part.buffers())), source.weight.device)
    assert kind is not None

    def run(x: Tensor) -> Tensor:
        with torch.no_grad():
            return plain(part(x.to(device, dtype if x.is_floating_point() else None, copy=True)))

    if kind == "embedding":
        entries = torch.arange(len(weight))
        table = _solve(source, entries, run(entries))
        return QuantisedLayer(name, kind, format, table, _steps(table, weight, format))
    impulses = _impulses(source, kind, weight)
    if not (silent := run(torch.zeros_like(impulses[:1]))).isfinite().all():
        # A dynamic quantiser may divide by its input's range.
        silent = nn.functional.hardshrink(run(impulses[:1] * 1e-20), 1e-15)
    bias = silent[0].reshape(len(weight), -1)[:, 0] if silent.any() else None
    static = _static_quantiser(lambda height: run(torch.full_like(impulses[:1], height)) - silent)
    height = _IMPULSE if static is None or static.scale is None else float(static.scale) * static.highest
    found = _solve(source, impulses * height, run(impulses * height) - silent)
    layer = QuantisedLayer(name, kind, format, found, _steps(found, weight, format), bias)

    noise = torch.randn(8, *impulses.shape[1:], generator=torch.Generator().manual_seed(0))
    x = (noise * (height / 4 if static else 1)).to(dtype)
    given, template = run(x), float_layer(source, found, bias)
    with torch.no_grad():
        candidates: list[Quantiser | None] = [static] if static else [None, *_DYNAMIC]
        best = min(candidates, key=lambda quantiser: float((template((quantiser or plain)(x.float())) - given).norm()))
    if best is not None:
        # The impulses were rounded too.
        layer = replace(layer, weight=found * height / best(torch.tensor([[height, 0.0]]))[0, 0], input=best)
    if bias is not None and static and static.scale is not None:
        layer = replace(layer, bias_step=static.scale * layer.step.max())
    off, allowed = deviation(layer, source, x, given)
    return layer if off <= allowed else None


def _impulses(source: Any, kind: Kind, weight: Tensor) -> Tensor:
    """Inputs that each hold a single 1, and that between them meet every weight."""
    if kind == "linear":
        return torch.eye(weight.shape[1])
    padded = source.padding_mode == "zeros" and not isinstance(source.padding, str)
    paddings = source.padding if padded else [0] * len(source.stride)
    reaches = zip(source.dilation, source.kernel_size, paddings, strict=True)
    margins = [max(0, dilation * (size - 1) - padding) for dilation, size, padding in reaches]
    phases = torch.eye(source.in_channels * math.prod(source.stride)).view(-1, source.in_channels, *source.stride)
    return nn.functional.pad(phases, [margin for margin in reversed(margins) for _ in range(2)])


def _solve(source: Any, impulses: Tensor, responses: Tensor) -> Tensor:
    """The weight with which `source` would give these responses. Each of them depends on one weight alone."""
    with torch.enable_grad():
        ones = float_layer(source, torch.ones_like(as_stored(source, plain(source.weight))), None).requires_grad_()
        output = ones(impulses)
        (sums,) = torch.autograd.grad(output, ones.weight, responses, retain_graph=True)
        (counts,) = torch.autograd.grad(output, ones.weight, output.detach())
    # An embedding's padding entry gets no gradient.
    return as_stored(source, (sums / counts).where(counts > 0, responses if responses.shape == sums.shape else 0))


def _static_quantiser(response: Callable[[float], Tensor]) -> Quantiser | None:
    """If the response to a constant input saturates, the levels of the staircase that leads there."""
    highest = response(_FAR)
    if not highest.any() or not torch.equal(highest, response(2 * _FAR)):
        return None
    below, above = 1 / _FAR**2, _FAR
    for _ in range(32):
        middle = math.sqrt(below * above)
        below, above = (below, middle) if response(middle).any() else (middle, above)
    level = response(2 * above).norm()
    return Quantiser(
        -round(float(response(-_FAR).norm() / level)), round(float(highest.norm() / level)), torch.tensor(2 * above)
    )


def _steps(weight: Tensor, source: Tensor, format: Format) -> Tensor:
    """The grid on which the weights lie, but no coarser than one scale for the whole tensor would make it."""
    largest = source.abs().max().clamp(min=torch.finfo().tiny)
    if format == "fp8":
        scale = largest / 224
        return (source.abs() * torch.finfo(_FLOAT8).eps).maximum(scale * float8_steps(torch.zeros(()).to(_FLOAT8)))
    levels = 2**8 if format == "int8" else 2**4
    # With room for the 7-bit weights that kernels without VNNI are given.
    coarsest, rows = largest / (63 if format == "int8" else 7), weight.flatten(1)
    for size in (size for size in (rows.shape[1], 256, 128, 64, 32, 16) if rows.shape[1] % size == 0 and size > 8):
        groups = rows.reshape(len(rows), -1, size).sort().values
        gaps, span = groups.diff(), groups[..., -1] - groups[..., 0]
        least = gaps.where(gaps > span[..., None] * 2.0**-16, torch.inf).amin(-1)
        if bool((span <= least * (levels + 1)).all()):
            return least.clamp(max=coarsest).repeat_interleave(size, 1).view(weight.shape)
    return coarsest
