"""Convolutions and pooling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from samebits.floats import along
from samebits.models.onnx_graph.table import (
    OPERATORS,
    at_least_single,
    first_extreme,
    lowest,
    numbers,
    operator,
    require,
)

Ints = Sequence[int] | None


class _Window:
    """The geometry that convolutions and pools share."""

    def __init__(self, x: Tensor, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str):
        self.rank = rank = x.ndim - 2
        self.kernel = list(kernel)
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        amounts = list(pads or [0] * 2 * rank)
        self.before, self.after = amounts[:rank], amounts[rank:]
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], kernel, self.strides, self.dilations, strict=True)
            totals = [max(0, (size - 1) // step * step + (k - 1) * gap + 1 - size) for size, k, step, gap in axes]
            self.before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
            self.after = [total - before for total, before in zip(totals, self.before, strict=True)]
        self.even = self.before == self.after
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilations, strict=True)]
        self.inner = list(range(-rank, 0))
        """The axes of `patches` that run over one window."""

    def suits_pytorch(self, x: Tensor) -> bool:
        """Whether PyTorch's own pools take it."""
        modest = all(2 * amount <= size for amount, size in zip(self.before, self.kernel, strict=True))
        return self.even and modest and self.rank <= 3 and x.is_floating_point()

    def padded(self, x: Tensor, value: float = 0, sign: int = 1) -> Tensor:
        pairs = reversed(list(zip(self.before, self.after, strict=True)))
        return functional.pad(x, [sign * amount for pair in pairs for amount in pair], value=value)

    def patches(self, padded: Tensor, ceil_mode: int, beyond: float = 0) -> Tensor:
        """Every window: (samples, channels, *positions, *kernel). With `ceil_mode`, the last may overhang."""
        for axis, (span, step, gap) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True)):
            size = padded.shape[2 + axis]
            last = (size - span + (step - 1) * ceil_mode) // step * step
            if ceil_mode and last >= size - self.after[axis]:
                last -= step
            overhang = [0, 0] * (padded.ndim - 3 - axis) + [0, last + span - size]
            padded = functional.pad(padded, overhang, value=beyond).unfold(2 + axis, span, step)[..., ::gap]
        return padded

    def function(self, name: str) -> Callable[..., Tensor]:
        require(self.rank <= 3)
        found: Callable[..., Tensor] = getattr(functional, f"{name}{self.rank}d")
        return found


@operator("Conv")
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    x, padding = (x, window.before) if window.even else (window.padded(x), 0)
    return window.function("conv")(x, weight, bias, window.strides, padding, window.dilations, group)


@operator("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    whole = window.function("conv_transpose")(
        x, weight, None, window.strides, 0, output_padding or 0, group, window.dilations
    )
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * step for size, step in zip(x.shape[2:], window.strides, strict=True)]
        # Runtimes differ on whether and where it is padded.
        require(all(map(int.__ge__, whole.shape[2:], output_shape)), "a kernel narrower than its stride")
    if output_shape:
        totals = [size - wanted for size, wanted in zip(whole.shape[2:], output_shape[-window.rank :], strict=True)]
        window.before = [max(0, total + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
        window.after = [total - before for total, before in zip(totals, window.before, strict=True)]
    cropped = window.padded(whole, sign=-1)
    return cropped if bias is None else cropped + along(bias, 1, x)


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor | list[Tensor]:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1 and window.suits_pytorch(x):
        pool = window.function("max_pool")
        return pool(x, kernel_shape, window.strides, window.before, window.dilations, bool(ceil_mode))
    least = lowest(x.dtype)
    patches = window.patches(window.padded(x, least), ceil_mode, least).flatten(-window.rank)
    if outputs == 1:
        return patches.amax(-1)
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    if storage_order:
        places = places.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *window.inner[::-1])
    places = window.patches(window.padded(places, -1), ceil_mode, -1).flatten(-window.rank)
    largest = patches.amax(-1, True)
    first = first_extreme(((patches == largest) & (places >= 0)).byte(), -1)
    return [largest.squeeze(-1), places.gather(-1, first).squeeze(-1)]


@operator("MaxUnpool")
def _max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, kernel_shape, window.before, window.after, strict=True)
    inferred = [(size - 1) * step + kernel - before - after for size, step, kernel, before, after in axes]
    shape = numbers(output_shape) or [*x.shape[:2], *inferred]
    return x.new_zeros(math.prod(shape)).scatter(0, places.flatten(), x.flatten()).view(shape)


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window, wide = _Window(x, kernel_shape, strides, dilations, pads, auto_pad), at_least_single(x)
    # PyTorch's pool in three dimensions takes no kernel that is larger than the input.
    if window.suits_pytorch(x) and window.rank < 3 and set(window.dilations) == {1}:
        pool = window.function("avg_pool")
        return pool(x, kernel_shape, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    counted = window.padded(torch.ones_like(wide[:1, :1]), count_include_pad)
    sums, counts = (window.patches(terms, ceil_mode).sum(window.inner) for terms in (window.padded(wide), counted))
    if count_include_pad and set(window.dilations) != {1}:
        # The standard's own case counts the overhang as padding, and ONNX Runtime does not.
        require((counts == math.prod(kernel_shape)).all(), "count_include_pad and a dilated window that overhangs")
    return (sums / counts).to(x.dtype)


@operator("LpPool")
def _lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return _norm(window.patches(window.padded(x), ceil_mode), p, window.inner).squeeze(window.inner)


@operator("GlobalLpPool")
def _global_lp_pool(x: Tensor, p: float = 2) -> Tensor:
    return _norm(x, p, list(range(2, x.ndim)))


def _norm(x: Tensor, order: float, axes: list[int]) -> Tensor:
    return at_least_single(x).abs().pow(order).sum(axes, True).pow(1 / order).to(x.dtype)


OPERATORS |= {
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
}
