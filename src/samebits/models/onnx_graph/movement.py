"""Operators that move data and compute nothing."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.floats import along
from samebits.models.onnx_graph.table import OPERATORS, dtype_of, numbers, operator, require

OPERATORS |= {
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long, device=x.device),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis) if inputs[1:] else inputs[0],
    "NonZero": lambda x: x.nonzero().T,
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


@operator("Constant")
def _constant(*, single: torch.dtype, **attributes: Any) -> Any:
    ((kind, value),) = attributes.items()
    require(kind != "sparse_value", "a sparse value")
    if kind.startswith("value_string"):
        return np.array(value, object)
    return value if kind == "value" else torch.tensor(value, dtype=single if "float" in kind else torch.long)


@operator("Dropout")
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, outputs: int, opset: int
) -> list[Tensor]:
    require(opset >= 7 and (not training_mode or (ratio is not None and not ratio)), "random training")
    require(outputs == 1 or opset >= 12, "a mask")
    return [x] if outputs == 1 else [x, torch.ones_like(x, dtype=torch.bool)]


@operator("EyeLike")
def _eye_like(x: Tensor, *, single: torch.dtype, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(dtype_of(dtype, single) if dtype else x.dtype)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    hot = _from_start(indices.long(), int(depth))[..., None] == torch.arange(int(depth), device=indices.device)
    return values[hot.long()].movedim(-1, axis)


@operator("Compress")
def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero().flatten())


@operator("ConstantOfShape")
def _constant_of_shape(shape: Tensor, value: Tensor | None = None, *, single: torch.dtype) -> Tensor:
    return (shape.new_zeros((), dtype=single) if value is None else value.reshape(())).expand(numbers(shape))


@operator("Reshape")
def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(numbers(shape))])


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(numbers(axes))
    for axis in sorted(axis % rank for axis in numbers(axes)):
        x = x.unsqueeze(axis)
    return x


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = [
        along(torch.arange(size, device=x.device), axis, indices[..., 0])
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batch, *indices.long().unbind(-1))]


@operator("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction in ("none", "add"):
        return x.index_put(indices.long().unbind(-1), updates, accumulate=reduction == "add")
    places = torch.arange(x.numel(), device=x.device).view(x.shape)[indices.long().unbind(-1)]
    return _scatter(x.flatten(), places.flatten(), updates.flatten(), 0, reduction).view(x.shape)


@operator("Scatter")
@operator("ScatterElements")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    places = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}[reduction]
    return x.scatter_reduce(axis, places, updates, name)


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
    return list(x.split(numbers(split) or [max(0, min(size, length - size * part)) for part in range(outputs)], axis))


def _cropped(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Without what negative pads remove."""
    return x.narrow(axis, max(0, -before), x.shape[axis] + min(0, before) + min(0, after))


@operator("Pad")
def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    padded, amounts = numbers(axes) or list(range(x.ndim)), numbers(pads)
    for axis, before, after in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        if not (before or after):
            continue
        if mode == "constant":
            fill = value.item() if isinstance(value, Tensor) else value
            later = [0, 0] * (x.ndim - 1 - axis % x.ndim)
            x = _cropped(functional.pad(x, [*later, max(0, before), max(0, after)], value=fill), axis, before, after)
            continue
        x = _cropped(x, axis, before, after)
        last, places = x.shape[axis] - 1, torch.arange(-max(0, before), x.shape[axis] + max(0, after), device=x.device)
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


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
