"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.defences.arithmetic import formulas, kernels
from samebits.defences.arithmetic.operators.reductions import average
from samebits.defences.arithmetic.operators.table import rule
from samebits.errors import NotExact

Weight = Tensor | None


def _standardised(rows: Tensor, eps: float, centre: bool = True) -> Tensor:
    """Each row along the last axis with unit mean square, as a new float32 tensor."""
    centred = rows - average(rows) if centre else rows.to(torch.promote_types(rows.dtype, torch.float32), copy=True)
    return centred.mul_(kernels.apply(formulas.rsqrt, average(centred * centred) + eps))


def _affine(values: Tensor, weight: Weight, bias: Weight, shape: Sequence[int], like: Tensor) -> Tensor:
    values = values.reshape(like.shape)
    values = values if weight is None else values.mul_(weight.reshape(shape))
    return (values if bias is None else values.add_(bias.reshape(shape))).to(like.dtype)


def _channels(input: Tensor) -> list[int]:
    return [-1, *[1] * (input.ndim - 2)]


@rule()
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardised(input.flatten(-len(normalized_shape)), eps), weight, bias, normalized_shape, input)


@rule()
def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Weight = None, eps: float | None = None) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rows = _standardised(input.flatten(-len(normalized_shape)), eps, centre=False)
    return _affine(rows, weight, None, normalized_shape, input)


@rule()
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    rows = input.unflatten(1, (num_groups, -1)).flatten(2)
    return _affine(_standardised(rows, eps), weight, bias, _channels(input), input)


@rule()
def batch_norm(input: Tensor, weight: Weight, bias: Weight, mean: Tensor, variance: Tensor, *settings: Any) -> Tensor:
    training, _, eps = settings[:3]
    if training:
        raise NotExact("without running statistics, a sample's result depends on its batch")
    scale = kernels.apply(formulas.rsqrt, variance + variance.new_full((1,), eps, dtype=torch.float32))
    scale = scale if weight is None else scale * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    return _affine(input * scale.view(_channels(input)), None, shift, _channels(input), input)


@rule()
def instance_norm(
    input: Tensor, weight: Weight, bias: Weight, mean: Tensor, variance: Tensor, *settings: Any
) -> Tensor:
    if settings[0]:
        return group_norm(input, input.shape[1], weight, bias, settings[2])
    return batch_norm(input, weight, bias, mean, variance, *settings)
