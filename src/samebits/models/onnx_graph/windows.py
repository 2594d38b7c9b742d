"""Convolutions, pooling and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import OPERATORS, numbers, operator, require

Ints = Sequence[int] | None


class _Window:
    """The geometry that convolutions and pools share."""

    def __init__(self, x: Tensor, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str):
        self.rank = rank = x.ndim - 2
        require(rank <= 3)
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        amounts = list(pads or [0] * 2 * rank)
        self.before, self.after = amounts[:rank], amounts[rank:]
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], kernel, self.strides, self.dilations, strict=True)
            totals = [max(0, (size - 1) // step * step + (k - 1) * gap + 1 - size) for size, k, step, gap in axes]
            self.before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
            self.after = [total - before for total, before in zip(totals, self.before, strict=True)]
        self.even = self.before == self.after

    def padded(self, x: Tensor, value: float = 0, sign: int = 1) -> Tensor:
        pairs = reversed(list(zip(self.before, self.after, strict=True)))
        return functional.pad(x, [sign * amount for pair in pairs for amount in pair], value=value)

    def function(self, name: str) -> Callable[..., Tensor]:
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
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require(not auto_pad.startswith("SAME"))
    window = _Window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    whole = window.function("conv_transpose")(
        x, weight, bias, window.strides, 0, output_padding or 0, group, window.dilations
    )
    return window.padded(whole, sign=-1)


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
) -> Tensor:
    require(outputs == 1 and x.is_floating_point())
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    padding = window.before
    if not window.even or any(2 * amount > size for amount, size in zip(padding, kernel_shape, strict=True)):
        require(not ceil_mode)
        x, padding = window.padded(x, -torch.inf), [0] * window.rank
    return window.function("max_pool")(x, kernel_shape, window.strides, padding, window.dilations, bool(ceil_mode))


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
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    require(set(window.dilations) == {1})
    pool = window.function("avg_pool")
    if window.even and all(2 * amount <= size for amount, size in zip(window.before, kernel_shape, strict=True)):
        return pool(x, kernel_shape, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    require(not ceil_mode)
    means = pool(window.padded(x), kernel_shape, window.strides)
    return means if count_include_pad else means / pool(window.padded(torch.ones_like(x)), kernel_shape, window.strides)


OPERATORS |= {
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
}


@operator("Resize")
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    opset: int,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    rule = coordinate_transformation_mode
    require(opset >= 11 and not (antialias or exclude_outside) and keep_aspect_ratio_policy == "stretch")
    require(rule in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric") and x.is_floating_point())
    for axis, old in enumerate(x.shape):
        scale = numbers(sizes)[axis] / old if numbers(sizes) else numbers(scales)[axis]
        new = numbers(sizes)[axis] if numbers(sizes) else int(np.float32(old) * np.float32(scale))
        if scale == 1:
            continue
        # Which pixel is nearest can hang on a tie, which runtimes break in float32.
        places: Any = np.arange(new, dtype=np.float32) if mode == "nearest" else torch.arange(new).to(x)
        if rule == "align_corners":
            require(new == old * scale or numbers(sizes))
            places = places * (old - 1) / max(1, new - 1)
        elif rule == "asymmetric":
            places = places / scale
        else:
            require(new > 1 or rule == "half_pixel")
            places = (places + 0.5) / scale - 0.5
        if mode == "nearest":
            rounded = {"floor": np.floor(places), "ceil": np.ceil(places), "round_prefer_ceil": np.floor(places + 0.5)}
            picked = torch.from_numpy(rounded.get(nearest_mode, np.ceil(places - 0.5))).long()
            x = x.index_select(axis, picked.clamp(0, old - 1).to(x.device))
        else:
            x = _interpolated(x, axis, places, cubic_coeff_a if mode == "cubic" else None)
    return x


def _interpolated(x: Tensor, axis: int, places: Tensor, cubic: float | None) -> Tensor:
    below, total = places.floor().long(), x.new_zeros(())
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        gap = (places - (below + offset)).abs()
        if cubic is None:
            weight = 1 - gap
        elif offset in (0, 1):
            weight = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1
        else:
            weight = cubic * (((gap - 5) * gap + 8) * gap - 4)
        neighbours = x.index_select(axis, (below + offset).clamp(0, x.shape[axis] - 1))
        total = total + neighbours * weight.view(-1, *[1] * (x.ndim - 1 - axis))
    return total
