"""Convolutions, pooling and resizing, over any number of spatial axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.defences.arithmetic import kernels
from samebits.defences.arithmetic.operators.reductions import mean, total
from samebits.defences.arithmetic.operators.table import RULES, divided, per_axis, rule
from samebits.defences.arithmetic.shapes import Axes

Setting = int | Sequence[int]


def _windows(values: Tensor, first: int, sizes: Sequence[int], strides: Sequence[int], gaps: Sequence[int]) -> Tensor:
    """A view in which the axes from `first` count windows, and new last axes run through each window."""
    for axis, (size, stride, gap) in enumerate(zip(sizes, strides, gaps, strict=True)):
        values = values.unfold(first + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    return values


def _flat(margins: Sequence[tuple[int, int]]) -> list[int]:
    return [each for pair in reversed(margins) for each in pair]


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, strides: Any, margins: Any, gaps: Any, groups: int
) -> Tensor:
    """A linear layer on each patch, so that nothing outside the patch can change a bit."""
    count = weight.ndim - 2
    if input.ndim < weight.ndim:
        return _convolve(input[None], weight, bias, strides, margins, gaps, groups)[0]
    # With channels last, a patch is a few long runs in memory.
    pixels = input.unflatten(1, (groups, -1)).transpose(0, 1).movedim(2, -1)
    pixels = functional.pad(pixels.contiguous(), [0, 0, *_flat(margins)])
    patches = _windows(pixels, 2, weight.shape[2:], strides, gaps).movedim(2 + count, -1)
    filters = weight.unflatten(0, (groups, -1)).movedim(2, -1)
    axes = Axes(1, count + 1, (1, 0, count + 2, *range(2, count + 2)))
    result = kernels.product(patches, filters, None if bias is None else bias.view(groups, -1), axes)
    return result.flatten(1, 2).to(input.dtype)


@rule("conv1d", "conv2d", "conv3d")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting | str = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    count = weight.ndim - 2
    gaps = per_axis(dilation, count)
    if isinstance(padding, str):
        reach = [gap * (size - 1) * (padding == "same") for size, gap in zip(weight.shape[2:], gaps, strict=True)]
        margins = [(each // 2, each - each // 2) for each in reach]
    else:
        margins = [(each, each) for each in per_axis(padding, count)]
    return _convolve(input, weight, bias, per_axis(stride, count), margins, gaps, groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting = 0,
    output_padding: Setting = 0,
    groups: int = 1,
    dilation: Setting = 1,
) -> Tensor:
    count = weight.ndim - 2
    strides, pads, extras, gaps = (per_axis(each, count) for each in (stride, padding, output_padding, dilation))
    sizes = [(size - 1) * step + 1 for size, step in zip(input.shape[-count:], strides, strict=True)]
    spread = input.new_zeros(*input.shape[:-count], *sizes)
    spread[(*[slice(None)] * (input.ndim - count), *(slice(None, None, step) for step in strides))] = input
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    before = [gap * (size - 1) - pad for size, gap, pad in zip(weight.shape[2:], gaps, pads, strict=True)]
    margins = [(each, each + extra) for each, extra in zip(before, extras, strict=True)]
    return _convolve(spread, filters, bias, [1] * count, margins, gaps, groups)


def _average_pool(
    count: int,
    input: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    sizes, strides, pads = (per_axis(each, count) for each in (kernel_size, stride or kernel_size, padding))
    overhang = []
    for length, size, step, pad in zip(input.shape[-count:], sizes, strides, pads, strict=True):
        more = -(length + 2 * pad - size) % step if ceil_mode else 0
        overhang.append((0, more if pad + more < size else 0))

    def sums(values: Tensor, fill: float) -> Tensor:
        padded = functional.pad(
            functional.pad(values, _flat([(each, each) for each in pads]), value=fill), _flat(overhang)
        )
        return kernels.total(_windows(padded, values.ndim - count, sizes, strides, [1] * count).flatten(-count))[..., 0]

    if divisor_override:
        return divided(sums(input, 0), divisor_override).float().to(input.dtype)
    return (sums(input, 0) / sums(input.new_ones(input.shape[-count:]), count_include_pad)).float().to(input.dtype)


def _adaptive_pool(count: int, input: Tensor, output_size: Setting) -> Tensor:
    wanted = per_axis(output_size, count)
    if all(each == 1 for each in wanted):
        return mean(input, list(range(-count, 0)), keepdim=True)
    for axis, size in zip(range(-count, 0), wanted, strict=True):
        length = input.shape[axis]
        spans = [(place * length // size, -(-(place + 1) * length // size)) for place in range(size)]
        input = torch.cat([mean(input.narrow(axis, start, stop - start), axis, True) for start, stop in spans], axis)
    return input


def _linear(share: Tensor) -> dict[int, Tensor]:
    return {0: 1 - share, 1: share}


def _cubic(share: Tensor) -> dict[int, Tensor]:
    """Keys's kernel with PyTorch's a = -0.75."""
    near = {tap: (x * 1.25 - 2.25) * x * x + 1 for tap, x in ((0, share), (1, 1 - share))}
    return near | {tap: ((x * -0.75 + 3.75) * x - 6) * x + 3 for tap, x in ((-1, share + 1), (2, 2 - share))}


def _grid(input: Tensor, axis: int, sizes: Any, factors: Any) -> tuple[Tensor, float]:
    """The output's positions along an axis, and how far apart they are in the input."""
    size = sizes[axis - 2] if sizes else int(input.shape[axis] * factors[axis - 2])
    return torch.arange(size, device=input.device), 1 / factors[axis - 2] if factors else input.shape[axis] / size


def _nearest(centre: float, input: Tensor, sizes: Any, factors: Any) -> Tensor:
    for axis in range(2, input.ndim):
        places, step = _grid(input, axis, sizes, factors)
        input = input.index_select(axis, ((places.float() + centre) * step).long().clamp(max=input.shape[axis] - 1))
    return input


def _interpolate(
    taps: Callable[[Tensor], dict[int, Tensor]], input: Tensor, sizes: Any, corners: bool, factors: Any
) -> Tensor:
    for axis in range(2, input.ndim):
        last, (places, step) = input.shape[axis] - 1, _grid(input, axis, sizes, factors)
        places = places.double() * (last / max(1, len(places) - 1)) if corners else (places.double() + 0.5) * step - 0.5
        below, shape = places.floor(), [-1, *[1] * (input.ndim - 1 - axis)]
        terms = [
            input.index_select(axis, (below.long() + tap).clamp(0, last)) * weight.float().view(shape)
            for tap, weight in taps(places - below).items()
        ]
        input = total(torch.stack(terms, -1), -1).to(input.dtype)
    return input


RULES["upsample_bicubic2d"] = functools.partial(_interpolate, _cubic)
for _count, _kind in enumerate(("linear", "bilinear", "trilinear"), 1):
    RULES[f"avg_pool{_count}d"] = functools.partial(_average_pool, _count)
    RULES[f"adaptive_avg_pool{_count}d"] = functools.partial(_adaptive_pool, _count)
    RULES[f"upsample_nearest{_count}d"] = functools.partial(_nearest, 0.0)
    RULES[f"upsample_nearest_exact{_count}d"] = functools.partial(_nearest, 0.5)
    RULES[f"upsample_{_kind}{_count}d"] = functools.partial(_interpolate, _linear)
