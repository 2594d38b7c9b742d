"""Normalisation and attention."""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import at_least_single, operator, require

_EPSILON = 9.999999747378752e-06


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = _EPSILON) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    require(spatial and (outputs == 1 or training_mode))
    wide, running = at_least_single(x), []
    if training_mode:
        spread, centre = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        pairs = ((mean, centre), (variance, spread))
        running = [(old * momentum + new * (1 - momentum)).to(old.dtype) for old, new in pairs]
        mean, variance = centre, spread
    mean, variance, scale, bias = (vector.to(wide.dtype) for vector in (mean, variance, scale, bias))
    return [functional.batch_norm(wide, mean, variance, scale, bias, eps=epsilon).to(x.dtype), *running]


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    require(outputs == 1)
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@operator("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    # In opset 18 they are given for each group, and later for each channel.
    scale, bias = (vector.repeat_interleave(x.shape[1] // len(vector)) for vector in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LRN")
def _lrn(x: Tensor, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1) -> Tensor:
    wide = at_least_single(x)
    squares = functional.pad(wide.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return wide.div(means.mul(alpha).add(bias).pow(beta)).to(x.dtype)


@operator("LpNormalization")
def _lp_normalise(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(at_least_single(x), p, axis, True)
    return (x / norm.where(norm != 0, 1)).to(x.dtype)


@operator("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    scale: float | None = None,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0,
) -> Tensor:
    require(outputs == 1 and query.ndim == 4 and not softcap)
    require(mask is None or (not is_causal and mask.shape[-1] == key.shape[2] and mask.ndim > 1))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, 0, bool(is_causal), scale=scale, enable_gqa=True
    )
