"""The steps of an IR's quantised weights, and its activation quantisers."""

from typing import Any

import torch
from torch import Tensor

from samebits.backends.openvino_graph import element, evaluated, is_quantised, kind, sources
from samebits.quantisation.layers import Format, Quantiser, float8_steps, unknown_format

_FLOAT8 = {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
_INTEGERS: dict[str, Format] = {"i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}


def values_of(constant: Any) -> Tensor:
    return torch.from_numpy(evaluated(constant))


def steps_of(weight: Any) -> tuple[Tensor, Format]:
    """The distance between the levels around each element of a dequantised constant, in its shape."""
    operator, shape = kind(weight), list(weight.get_shape())
    if operator == "Constant":
        if (name := element(weight)) in _FLOAT8:
            return float8_steps(values_of(weight).to(_FLOAT8[name])), "fp8"
        if name not in _INTEGERS:
            raise unknown_format(name)
        return torch.ones(()).expand(shape), _INTEGERS[name]
    if operator == "FakeQuantize":
        levels, (low, high) = weight.get_node().get_attributes()["levels"], map(values_of, sources(weight)[3:])
        return ((high - low).abs() / (levels - 1)).expand(shape), "int4" if levels <= 16 else "int8"
    if operator == "FakeConvert":
        scale, dtype = values_of(sources(weight)[1]), _FLOAT8[weight.get_node().get_attributes()["destination_type"]]
        return float8_steps((values_of(weight) * scale).to(dtype)) / scale.abs(), "fp8"
    first, *others = sources(weight)
    if operator == "Multiply" and not is_quantised(first):
        first, others = others[0], [first]
    if operator not in ("Convert", "Subtract", "Multiply", "Reshape", "Squeeze", "Unsqueeze", "Transpose"):
        raise unknown_format("a codebook" if operator == "Gather" else f"values that pass through {operator}")
    step, format_name = steps_of(first)
    if operator == "Multiply":
        step = step * values_of(others[0]).abs()
    elif operator == "Transpose":
        step = step.permute(values_of(others[0]).long().tolist() or list(range(step.ndim))[::-1])
    return step.expand(shape) if operator in ("Subtract", "Multiply") else step.reshape(shape), format_name


def quantiser_of(rounded: Any) -> Quantiser | None:
    """Of a FakeQuantize or FakeConvert with constant ranges. None if it also rescales or shifts its values."""
    settings, ranges = rounded.get_node().get_attributes(), [values_of(source) for source in sources(rounded)[1:]]
    if kind(rounded) == "FakeConvert":
        limits, shifts = torch.finfo(dtype := _FLOAT8[settings["destination_type"]]), ranges[1:] and ranges[1].any()
        return None if shifts else Quantiser(limits.min, limits.max, 1 / ranges[0], float8=dtype)
    low, high, out_low, out_high = ranges
    if not (torch.allclose(low, out_low) and torch.allclose(high, out_high)):
        return None
    scale = (high - low) / (settings["levels"] - 1)
    return Quantiser(0, settings["levels"] - 1, scale, (-low / scale).round())
