"""PyTorch's operators that need no rule. Names are as `operator_name` gives them."""

from collections.abc import Callable
from typing import Any

from samebits.torch_private import operator_library

_READ = """get set len bool number index hash repr format iter reversed contains deepcopy dim ndimension size
numel nelement stride storage_offset element_size data_ptr get_device item tolist is_contiguous is_floating_point
is_complex is_nonzero is_inference result_type promote_types device set_grad_enabled requires_grad log_api_usage_once
assert assert_async"""
_MOVE = """getitem setitem view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze t transpose
swapaxes swapdims permute movedim moveaxis expand expand_as broadcast_to broadcast_tensors narrow select slice split
split_with_sizes tensor_split chunk unbind unfold as_strided diagonal diag diag_embed contiguous clone detach alias cpu
cuda copy cat concat concatenate stack hstack vstack repeat tile repeat_interleave roll flip rot90 tril triu pad
constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle im2col meshgrid embedding index_select gather
take_along_dim masked_select masked_fill masked_scatter index_copy index_fill where nonzero fill fill_diagonal zero
zeros ones full eye empty empty_strided zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty
new_tensor tensor as_tensor asarray scalar_tensor from_numpy"""
_SELECT = """eq ne lt le gt ge equal isnan isinf isfinite isneginf isposinf isin any all logical_and logical_or
logical_not logical_xor and or xor invert count_nonzero searchsorted bucketize abs neg negative positive sign floor ceil
trunc frac nan_to_num relu relu6 hardtanh threshold clamp clip clamp_min clamp_max maximum minimum amax amin aminmax
max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"""

UNROUNDED = frozenset(f"{_READ} {_MOVE} {_SELECT}".split())
CHECKED = {"round": "decimals", "scatter": "reduce", "max": None, "min": None, "argmax": None, "argmin": None}
"""Exact unless they get this keyword. All give the first of equal values, which a compiler has got wrong."""
CASTS = frozenset("to type type_as float double half bfloat16 long int short char byte".split())  # noqa: SIM905
RANDOM = ("rand", "bernoulli", "multinomial", "uniform", "normal", "poisson", "exponential", "geometric")
_IN_PLACE = frozenset("iadd isub imul idiv itruediv ipow ifloordiv iand ior ixor".split())  # noqa: SIM905


def operator_name(function: Callable[..., Any]) -> tuple[str, bool]:
    """Without underscores and overload, and whether it works in place. Another library's operator keeps its prefix."""
    name = getattr(function, "__name__", str(function))
    if library := operator_library(function):
        name = name.partition(".")[0]
        if library != "aten":
            return f"{library}::{name}", False
    if name in ("__int__", "__float__"):
        return "number", False
    bare = name.strip("_")
    return (bare[1:], True) if bare in _IN_PLACE else (bare, name.endswith("_") and not name.endswith("__"))
