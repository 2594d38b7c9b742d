"""Operators that read an image between its pixels: resizing, grids and regions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.floats import along
from samebits.models.onnx_graph.table import at_least_single, numbers, operator, require


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized. `start` and `end` crop it, as shares of its length."""

    old: int
    new: int
    scale: float
    start: float = 0
    end: float = 1

    def places(self, steps: Any, rule: str) -> Any:
        """Where each new pixel lies among the old. `steps` counts them, in the dtype that this is computed in."""
        last = self.old - 1
        if rule == "tf_crop_and_resize":
            if self.new == 1:
                return steps + (self.start + self.end) / 2 * last
            return self.start * last + steps * (self.end - self.start) * last / (self.new - 1)
        if rule == "align_corners" or (rule == "pytorch_half_pixel" and self.new == 1):
            return steps * last / max(1, self.new - 1)
        if rule == "asymmetric":
            return steps / self.scale
        centres = (steps + 0.5) / self.scale
        if rule == "tf_half_pixel_for_nn":
            return centres
        if rule == "half_pixel_symmetric":
            return (self.old - self.new / self.scale) / 2 + centres - 0.5
        require(rule in ("half_pixel", "pytorch_half_pixel"), f"the coordinates {rule}")
        return centres - 0.5


def _resized_axes(olds: list[int], scales: list[float], sizes: list[int], roi: list[float], policy: str) -> list[_Axis]:
    """Lengths are rounded in float32, as the scales are."""
    if sizes:
        scales = [new / old for new, old in zip(sizes, olds, strict=True)]
    if sizes and policy != "stretch":
        scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(olds)
        sizes = [int(np.float32(old) * np.float32(scales[0]) + 0.5) for old in olds]
    sizes = sizes or [int(np.float32(old) * np.float32(scale)) for old, scale in zip(olds, scales, strict=True)]
    crops = [roi[: len(olds)], roi[len(olds) :]] if roi else []
    return [_Axis(*axis) for axis in zip(olds, sizes, scales, *crops, strict=True)]


@operator("Resize")
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if opset < 11:
        return _upsample(x, roi, mode=mode)
    # The standard does not say how the result is rounded.
    require(mode == "nearest" or x.is_floating_point(), "interpolated integers")
    rule, axes = coordinate_transformation_mode, axes or range(x.ndim)
    crops = rule == "tf_crop_and_resize"
    olds = [x.shape[axis] for axis in axes]
    changes = _resized_axes(olds, numbers(scales), numbers(sizes), numbers(roi) * crops, keep_aspect_ratio_policy)
    result, outside = at_least_single(x), []
    for axis, change in zip(axes, changes, strict=True):
        if change == _Axis(change.old, change.old, 1):
            continue
        # Which pixel is nearest can hang on a tie, which runtimes break in float32.
        rough = change.places(np.arange(change.new, dtype=np.float32), rule)
        if crops:
            outside.append(along(torch.from_numpy((rough < 0) | (rough > change.old - 1)).to(x.device), axis, x))
        if mode == "nearest":
            rounded = {"floor": np.floor(rough), "ceil": np.ceil(rough), "round_prefer_ceil": np.floor(rough + 0.5)}
            picked = torch.from_numpy(rounded.get(nearest_mode, np.ceil(rough - 0.5))).long()
            result = result.index_select(axis, picked.clamp(0, change.old - 1).to(x.device))
        else:
            places = change.places(torch.arange(change.new).to(result), rule)
            cubic, sharpness = cubic_coeff_a if mode == "cubic" else None, min(change.scale, 1) if antialias else 1
            result = _interpolated(result, axis, places, cubic, sharpness, bool(exclude_outside))
    for mask in outside:
        result = result.masked_fill(mask, extrapolation_value)
    return result.to(x.dtype)


@operator("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """It is also the first version of Resize, whose nearest pixel is the next one on an axis that shrinks."""
    for axis, scale in enumerate(numbers(scales)):
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil" if scale < 1 else "floor"}
        x = _resize(x, None, [scale], opset=11, axes=[axis], mode=mode, **settings)  # type: ignore[arg-type]
    return x


def _interpolated(
    x: Tensor, axis: int, places: Tensor, cubic: float | None = None, sharpness: float = 1, inside_only: bool = False
) -> Tensor:
    """The values at `places` along an axis. A `sharpness` below 1 widens the filter, against aliasing."""
    reach, below = math.ceil((1 if cubic is None else 2) / sharpness), places.floor().long()
    taps = below + torch.arange(1 - reach, reach + 1, device=x.device)[:, None]
    gap = (places - taps).abs() * sharpness
    if cubic is None:
        weights = (1 - gap).clamp(min=0)
    else:
        near, far = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1, cubic * (((gap - 5) * gap + 8) * gap - 4)
        weights = torch.where(gap <= 1, near, far * (gap < 2))
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < x.shape[axis]))
    if inside_only or sharpness < 1:
        weights = weights / weights.sum(0)
    neighbours = zip(taps.clamp(0, x.shape[axis] - 1), weights, strict=True)
    return torch.stack([x.index_select(axis, tap) * along(weight, axis, x) for tap, weight in neighbours]).sum(0)


@operator("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    require(x.is_floating_point() and (x.ndim == 4 or (x.ndim == 5 and mode != "bicubic")))
    wide = at_least_single(x)
    return functional.grid_sample(wide, grid.to(wide.dtype), mode, padding_mode, bool(align_corners)).to(x.dtype)


@operator("RoiAlign")
def _roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Tensor:
    shifted, bins = opset >= 16 and coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    corners = at_least_single(rois) * spatial_scale - 0.5 * shifted
    starts, spans = corners[:, :2].flip(1), (corners[:, 2:] - corners[:, :2]).flip(1)
    spans = spans if shifted else spans.clamp(min=1)
    pooled = [x.new_zeros(0, x.shape[1], *bins)]
    for image, start, span in zip(numbers(images), starts, spans, strict=True):
        samples = [
            _bin_samples(start[axis], span[axis], bins[axis], sampling_ratio, x.shape[2 + axis]) for axis in (0, 1)
        ]
        (rows, row_weights), (columns, column_weights) = samples
        terms = x[image][:, rows[:, None], columns] * (row_weights[:, None] * column_weights)
        terms = terms.view(x.shape[1], output_height, len(rows) // output_height, output_width, -1)
        # Each sample has four terms. The standard's own case takes the largest term, and not the largest sample.
        pooled.append((4 * terms.mean((2, 4)) if mode == "avg" else terms.amax((2, 4)))[None].to(x.dtype))
    return torch.cat(pooled)


def _bin_samples(start: Tensor, span: Tensor, bins: int, ratio: int, length: int) -> tuple[Tensor, Tensor]:
    """The two pixels beside each sample along one axis of a region, and their weights: (bins * samples * 2,)."""
    count = ratio or math.ceil(np.float32(span.item()) / np.float32(bins))
    if count < 1:
        return start.new_zeros(bins, dtype=torch.long), start.new_zeros(bins)
    places = start + (torch.arange(bins * count).to(start) + 0.5) * (span / (bins * count))
    inside, places = (places >= -1) & (places <= length), places.clamp(0, length - 1)
    below = places.floor()
    pixels = torch.stack([below, below + 1], 1).long().clamp(max=length - 1)
    return pixels.flatten(), (torch.stack([below + 1 - places, places - below], 1) * inside[:, None]).flatten()
