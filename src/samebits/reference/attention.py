"""Attention for the reference, a few queries at a time.

Unfused attention holds a score for every pair of tokens, several times over and in float64. For long inputs that
would take most of the reference's memory and time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MOST_SCORES = 2**20


def _in_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(64, _MOST_SCORES // max(1, math.prod(query.shape[:-2]) * keys))
    if queries <= step or (is_causal and attn_mask is not None):
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if is_causal:
        attn_mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril()
    parts = []
    for rows in (slice(start, start + step) for start in range(0, queries, step)):
        mask = None if attn_mask is None else attn_mask.expand(*attn_mask.shape[:-2], queries, keys)[..., rows, :]
        parts.append(scaled_dot_product_attention(query[..., rows, :], key, value, mask, dropout_p, **options))
    return torch.cat(parts, -2)


class AttentionInParts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        plain = (
            func is scaled_dot_product_attention
            and set(types) <= {Tensor}
            and not any(each.is_nested for each in args[:1])
        )
        return (_in_parts if plain else func)(*args, **kwargs or {})
