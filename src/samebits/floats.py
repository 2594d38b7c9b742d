"""Floating-point formats and distances."""

import hashlib

import torch
from torch import Tensor

DTYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
QUANTISED = {"int8": torch.int8, "int4": _INT4, "fp8": torch.float8_e4m3fn}
"""The quantised formats. Each dtype only stands for its format in a backend's options: nothing is cast to it."""
TF32_EPSILON = 2.0**-10
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_option(dtype: torch.dtype) -> str:
    """How a backend's `dtype=` option spells it."""
    return next((name for name, known in (DTYPES | QUANTISED).items() if known == dtype), dtype_name(dtype))


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def real(values: Tensor) -> Tensor:
    """A dense, real tensor: a complex one gains a last axis of two."""
    values = values.to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def bits(values: Tensor) -> Tensor:
    """The same memory as integers."""
    values = real(values).resolve_neg()
    return values.view(_BITS[values.element_size()])


def same_bits(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.shape == second.shape and torch.equal(bits(first), bits(second))


def digest(values: Tensor) -> str:
    """SHA-256 of a tensor's type, shape and values."""
    found = hashlib.sha256(f"{dtype_name(values.dtype)} {tuple(values.shape)}".encode())
    found.update(bits(values.detach().to_dense().cpu().reshape(-1)).contiguous().numpy().data)
    return found.hexdigest()


def ordinal(values: Tensor) -> Tensor:
    """Position of each float on its format's number line, as int64, with both zeros at 0."""
    pattern = bits(values).long()
    magnitude = pattern & torch.iinfo(_BITS[values.element_size()]).max
    return torch.where(pattern < 0, -magnitude, magnitude)


def ulp_distance(first: Tensor, second: Tensor) -> Tensor:
    """How many floats lie from one to the other, as float64, counted in the coarser of the two formats."""
    dtype = max(first.dtype, second.dtype, key=epsilon)
    start, end = ordinal(first.to(dtype)), ordinal(second.to(dtype))
    # Across zero, the difference of two float64 ordinals can overflow int64.
    across_zero = (start < 0) != (end < 0)
    return torch.where(across_zero, start.double().abs() + end.double().abs(), (start - end).abs().double())


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Absolute difference in float64: 0 between equal infinities or two NaNs, infinite between NaN and a number."""
    first, second = real(first).double(), real(second).double()
    agree = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs_().nan_to_num_(nan=torch.inf, posinf=torch.inf).masked_fill_(agree, 0.0)


def input_spacing(batch: Tensor) -> Tensor:
    """One float32 ULP at each element of each sample, but no less than at 1/256 of that sample's largest magnitude.

    The true ULP at zero is 1e-45, which would leave a black pixel unmoved. An all-zero sample counts as having
    a largest magnitude of 1.
    """
    size = batch.float().abs().nan_to_num(0, 0).reshape(len(batch), -1)
    largest = size.amax(1, keepdim=True)
    size = size.maximum(largest.masked_fill(largest == 0, 1) / 256)
    power_of_two = (bits(size) & 0x7F800000).view(torch.float32)
    return (power_of_two * epsilon(torch.float32)).view(batch.shape)


def checksum(values: Tensor) -> int:
    """A quick sum of a tensor's bits, to notice a write to it."""
    patterns = bits(values.detach())
    # A sum in a wider type would copy the tensor.
    return (
        int(patterns.sum(dtype=patterns.dtype))
        if patterns.element_size() > 2
        else sum(int(part.sum()) for part in patterns.reshape(-1).split(2**20))
    )


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast along one axis of `like`."""
    return values.view(-1, *[1] * (like.ndim - 1 - axis % like.ndim))
