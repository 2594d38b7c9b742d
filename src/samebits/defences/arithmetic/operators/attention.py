"""Attention in which a masked or future key is absent: it changes no scale and no sum."""

import math

import torch
from torch import Tensor

from samebits.defences.arithmetic import LEAST_ATTENTION_OVERLAP, formulas, kernels
from samebits.defences.arithmetic.operators.reductions import exponentials
from samebits.defences.arithmetic.operators.table import rule
from samebits.defences.arithmetic.shapes import Axes
from samebits.errors import NotExact

_SCORES = 2**20
"""How many scores are held at once."""


@rule()
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise NotExact("its dropout is random, even after model.eval()")
    if query.dtype == torch.float64:
        raise NotExact("it has float32's precision at most, and got torch.float64")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    # Each token's values get a scale of their own, which moves into that token's weight.
    units = kernels.apply(formulas.row_scale, value.abs().amax(-1, keepdim=True))
    parts = [key, units.mT, (value / units).nan_to_num_(0).mT]
    if enable_gqa:
        parts = [each.unsqueeze(-3) for each in parts]
        queries = query.unflatten(-3, (key.shape[-3], -1))
    else:
        queries = query
    stack = torch.broadcast_shapes(queries.shape[:-2], parts[0].shape[:-2], parts[2].shape[:-2])
    queries, keys, units, values = (each.expand(*stack, -1, -1) for each in (queries.float() * scale, *parts))
    count, length, axes = query.shape[-2], key.shape[-2], Axes(len(stack))
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*(query.shape[:-2] if enable_gqa else stack), count, length)
        attn_mask = attn_mask.unflatten(-3, stack[-2:]) if enable_gqa else attn_mask

    def attend(start: int, stop: int) -> Tensor:
        seen = min(stop, length) if is_causal else length
        scores = kernels.product(queries[..., start:stop, :], keys[..., :seen, :], axes=axes)
        if is_causal:
            places = torch.arange(max(stop, seen), device=scores.device)
            scores.masked_fill_(places[:seen] > places[start:stop, None], -math.inf)
        if attn_mask is not None:
            mask = attn_mask[..., start:stop, :seen]
            if mask.is_floating_point():
                scores, mask = scores.add_(mask), mask != -math.inf
            scores = torch.where(mask, scores, -math.inf)
        weights, total = exponentials(scores, scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0))
        weights = torch.where(weights == 0, weights, weights * units[..., :seen])
        mixed = kernels.product(weights, values[..., :seen], None, axes, 1.0, LEAST_ATTENTION_OVERLAP)
        # A sum is at least 1, unless the query sees no key and gives zeros.
        return mixed.div_(total.clamp_(min=1))

    if torch.compiler.is_exporting():
        result = attend(0, count)
    else:
        step = max(64, _SCORES // max(1, math.prod(stack) * length))
        result = torch.cat([attend(start, min(count, start + step)) for start in range(0, max(1, count), step)], -2)
    return (result.flatten(-4, -3) if enable_gqa else result).to(query.dtype)
