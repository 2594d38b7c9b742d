"""Rewrite operators that the float64 run cannot take whole as simpler ones that it can."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samebits import torch_private
from samebits.torch_private import OpOverload


def _grouped_product(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One matrix product for each expert of a mixture. `offs` holds where each group ends in a 2-D operand.

    Only the experts that got a token are widened. What lies past the last group, which kernels leave unwritten, is 0.
    """
    if bias is not None:
        raise NotImplementedError("grouped_mm with a bias has no float64 form")
    left, right = left.to(out_dtype or left.dtype), right.to(out_dtype or left.dtype)
    if offs is None:
        return left @ right
    groups = [slice(start, end) for start, end in pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for expert, group in enumerate(groups):
        if group.start == group.stop:
            continue
        if right.ndim == 3:
            result[group] = left[group] @ right[expert]
        else:
            result[:, group] = left[expert] @ right[:, group]
    return result


def _int8_weight_product(data: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (data @ weight.to(data.dtype).T) * scales


_REWRITES: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
    "aten::_weight_int8pack_mm": _int8_weight_product,
}


def rewrite(func: OpOverload) -> Callable[..., Any] | None:
    """The simpler form that always replaces this operator, if it has one."""
    if torch.is_inference_mode_enabled() and (composite := torch_private.composite_kernel(func)):
        # Autograd splits these, such as `linear`, before an operator mode sees them. Inference mode skips that step.
        return composite
    if func is torch.ops.aten.binary_cross_entropy_with_logits.default:
        # Its terms cancel, which only noise on each of them shows.
        return torch_private.decomposition(func)
    return _REWRITES.get(func.name())
