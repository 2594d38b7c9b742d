"""Operators that move data and compute nothing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import OPERATORS, numbers, operator, require

OPERATORS |= {
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long, device=x.device),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(numbers(axes)),
    "Expand": lambda x, shape: x.expand(torch.broadcast_tensors(x, x.new_empty(()).expand(numbers(shape)))[0].shape),
    "Tile": lambda x, repeats: x.repeat(numbers(repeats)),
    "Trilu": lambda x, k=0, upper=1: (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k)),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, _from_start(indices, x.shape[axis])),
}


def _from_start(indices: Tensor, length: int) -> Tensor:
    return torch.where(indices < 0, indices + length, indices).long()


@operator("Dropout")
def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, outputs: int) -> Tensor:
    require(outputs == 1 and not training_mode)
    return x


@operator("ConstantOfShape")
def _constant_of_shape(shape: Tensor, value: Tensor | None = None, *, single: torch.dtype) -> Tensor:
    return (shape.new_zeros((), dtype=single) if value is None else value.reshape(())).expand(numbers(shape))


@operator("Reshape")
def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(numbers(shape))])


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(numbers(axes))
    for axis in sorted(each % rank for each in numbers(axes)):
        x = x.unsqueeze(axis)
    return x


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    require(not batch_dims)
    return x[indices.unbind(-1)]


@operator("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"))
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@operator("ScatterElements")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"))
    return (x.scatter if reduction == "none" else x.scatter_add)(axis, _from_start(indices, x.shape[axis]), updates)


@operator("Slice")
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(numbers(starts))
    cuts = zip(
        numbers(starts), numbers(ends), numbers(axes) or range(count), numbers(steps) or [1] * count, strict=True
    )
    for start, end, axis, step in cuts:
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
    return x


@operator("Split")
def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> list[Tensor]:
    length = x.shape[axis]
    size = -(-length // outputs)
    return list(x.split(numbers(split) or [max(0, min(size, length - size * each)) for each in range(outputs)], axis))


@operator("Pad")
def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    along, amounts = numbers(axes) or list(range(x.ndim)), numbers(pads)
    for axis, before, after in zip(along, amounts[: len(along)], amounts[len(along) :], strict=True):
        if not (before or after):
            continue
        if mode == "constant":
            fill = value.item() if isinstance(value, Tensor) else value
            x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, after], value=fill)
            continue
        require(min(before, after) >= 0)
        last, places = x.shape[axis] - 1, torch.arange(-before, x.shape[axis] + after, device=x.device)
        mirrored = last - (places % max(1, 2 * last) - last).abs()
        x = x.index_select(
            axis, {"edge": places.clamp(0, last), "wrap": places % (last + 1), "reflect": mirrored}[mode]
        )
    return x


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)
