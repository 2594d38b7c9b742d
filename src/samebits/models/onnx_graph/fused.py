"""The float operators that ONNX Runtime's optimisers write, most of them in its domain `com.microsoft`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import OPERATORS, at_least_single, operator, require

_EPSILON = 9.999999960041972e-13


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def _gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(x if bias is None else x + bias)


@operator("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Tensor, alpha: float = 1.7020000219345093) -> Tensor:
    return x * (x * alpha).sigmoid()


@operator("com.microsoft.FusedMatMul")
def _fused_product(
    a: Tensor,
    b: Tensor,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b) * alpha


@operator("SimplifiedLayerNormalization")
def _simplified_norm(
    x: Tensor,
    scale: Tensor,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 9.999999747378752e-06,
    stash_type: int = 1,
) -> Tensor:
    require(outputs == 1, "its statistics as outputs")
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    total = x + skip if bias is None else x + skip + bias
    variance, mean = torch.var_mean(at_least_single(total), -1, correction=0, keepdim=True)
    return [
        functional.layer_norm(total, x.shape[-1:], scale, shift, epsilon),
        mean,
        (variance + epsilon).rsqrt(),
        total,
    ]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = _EPSILON
) -> list[Tensor]:
    total = x + skip if bias is None else x + skip + bias
    inverse = (at_least_single(total).square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return [functional.rms_norm(total, [x.shape[-1]], scale, epsilon), torch.zeros_like(inverse), inverse, total]


@operator("com.microsoft.EmbedLayerNormalization")
def _embed_and_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """Its second output is each sample's number of tokens."""
    placed = position_table[: tokens.shape[1]] if positions is None else position_table[positions]
    total = token_table[tokens] + placed
    if segments is not None and segment_table is not None:
        total = total + segment_table[segments]
    lengths = tokens.new_zeros(len(tokens)) if mask is None else (mask == 1).sum(1)
    return [functional.layer_norm(total, total.shape[-1:], scale, shift, epsilon), lengths.int(), total]


def _visible(mask: Tensor, samples: int, tokens: int) -> Tensor:
    """Which keys each query sees, from a mask of lengths, of ends and starts, of keys, or of queries and keys."""
    if mask.ndim > 1:
        require(mask.ndim < 4, "a mask of four axes")
        return (mask > 0).view(len(mask), 1, -1, mask.shape[-1])
    require(len(mask) in (samples, 2 * samples), "a mask of packed sequences")
    places, bounds = torch.arange(tokens, device=mask.device), mask.view(-1, samples, 1, 1, 1)
    return (places < bounds[0]) & (places >= (bounds[1] if len(bounds) == 2 else 0))


def attend(
    projections: tuple[Tensor, ...],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    **others: Any,
) -> Tensor:
    """Attention on the query, key and value, each (samples, tokens, features), with no cache."""
    require(not any(others.values()), ", ".join(name for name, value in others.items() if value))
    query, key, value = (part.unflatten(-1, (num_heads, -1)).transpose(1, 2) for part in projections)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores if bias is None else scores + bias
    if mask is not None:
        scores = torch.where(_visible(mask, len(key), key.shape[2]), scores, scores + mask_filter_value)
    if unidirectional:
        require(query.shape[2] == key.shape[2], "a causal mask on keys of another length")
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return (OPERATORS["Softmax"](scores, opset=13) @ value).transpose(1, 2).flatten(2)  # type: ignore[no-any-return]


@operator("com.microsoft.Attention")
def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    outputs: int,
    qkv_hidden_sizes: list[int] | None = None,
    **settings: Any,
) -> Tensor:
    require(past is None and outputs == 1, "a KV cache")
    joined = functional.linear(x, weights.mT, bias)
    parts = joined.split_with_sizes(qkv_hidden_sizes, -1) if qkv_hidden_sizes else joined.chunk(3, -1)
    return attend(parts, mask, attention_bias, **settings)


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    outputs: int,
    **settings: Any,
) -> Tensor:
    parts: tuple[Tensor, ...] = (query, key, value)
    require(outputs == 1 and all(part.ndim == 3 for part in parts), "a KV cache or packed inputs")
    if bias is not None:
        parts = tuple(map(torch.add, parts, bias.split_with_sizes([part.shape[-1] for part in parts])))
    return attend(parts, mask, attention_bias, **settings)
