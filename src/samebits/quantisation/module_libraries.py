"""Read the layers that torchao, torch.ao and compressed-tensors have converted, and spell each library's recipe."""

import copy
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samebits.floats import dtype_name
from samebits.quantisation.layers import Format, Kind, QuantisedLayer, Quantiser, float8_steps

_INTEGERS: dict[int, Format] = {8: "int8", 4: "int4"}


class UnknownFormat(Exception):
    """The message is the format's name."""


class UnknownWidth(UnknownFormat):
    """Its numbers are not int8, int4 or fp8, whatever the user declares."""


def kind_of(part: nn.Module) -> Kind | None:
    """Of a float layer, or of one that kept its class. GPT-2's `Conv1D` is a linear layer."""
    if isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D":
        return "linear"
    if isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "convolution"
    return "embedding" if isinstance(part, nn.Embedding) else None


def plain(values: Tensor) -> Tensor:
    return values.detach().float().cpu()


def _optional(values: Tensor | None) -> Tensor | None:
    return None if values is None else plain(values)


def _integer_format(bits: int) -> Format:
    if bits not in _INTEGERS:
        raise UnknownWidth(f"int{bits}")
    return _INTEGERS[bits]


def _spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """One scale for each block, made to broadcast against the weight."""
    scale = plain(scale).abs().reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    for axis, size in enumerate(shape):
        if 1 < (blocks := scale.shape[axis]) < size:
            scale = scale.repeat_interleave(-(-size // blocks), axis).narrow(axis, 0, size)
    return scale


def _float8_input(dtype: torch.dtype, per_row: bool, scale: Tensor | None = None) -> Quantiser:
    return Quantiser(torch.finfo(dtype).min, torch.finfo(dtype).max, scale, per_row=per_row, float8=dtype)


def _single(values: Tensor | None) -> Tensor | None:
    """A static quantiser's scale or zero point."""
    if values is not None and values.numel() > 1:
        raise UnknownFormat("static activation scales for parts of a tensor")
    return None if values is None else plain(values).reshape(())


def _per_row(granularity: object) -> bool:
    if (name := type(granularity).__name__) not in ("PerRow", "PerTensor"):
        raise UnknownFormat(f"activations quantised {name}")
    return name == "PerRow"


def _int8_input(weight: Any) -> Quantiser | None:
    if (settings := weight.act_quant_kwargs) is None:
        return None
    half = 64 if getattr(settings, "reduce_range", False) else 128
    scale, zero = _single(weight.act_quant_scale), _single(weight.act_quant_zero_point)
    symmetric = settings.mapping_type.name != "ASYMMETRIC"
    return Quantiser(-half, half - 1, scale, 0.0 if zero is None else zero, symmetric, _per_row(settings.granularity))


def read_torchao(name: str, part: Any) -> QuantisedLayer:
    weight: Any = getattr(part, "weight", None)
    tensor, kind = type(weight).__name__, kind_of(part)
    if kind is None or type(part).__module__.startswith("torchao") or type(part).__name__ == "Conv1D":
        raise UnknownFormat(type(part).__name__)
    format: Format
    before, activations = _optional(getattr(weight, "act_pre_scale", None)), None
    if tensor == "Int8Tensor":
        format, activations = "int8", _int8_input(weight)
        values, step = weight.dequantize(torch.float32), _spread(weight.scale, weight.shape)
    elif tensor == "IntxUnpackedToInt8Tensor":
        format = _integer_format(int(dtype_name(weight.target_dtype).removeprefix("int")))
        activations = weight.activation_quantization and Quantiser(-128, 127, per_row=True)
        values, step = weight.dequantize(), _spread(weight.scale, weight.shape)
    elif tensor == "Float8Tensor":
        format, settings = "fp8", weight.act_quant_kwargs
        activations = settings and _float8_input(settings.float8_dtype, _per_row(settings.granularity))
        values = weight.dequantize(torch.float32)
        step = _spread(weight.scale, weight.shape) * float8_steps(weight.qdata).cpu()
    elif tensor == "Int4OpaqueTensor" and weight.act_mapping_type is None:
        # Only its kernel knows how the levels are packed.
        values = plain(nn.functional.linear(torch.eye(weight.shape[1], dtype=weight.dtype), weight)).T
        values = values if before is None else values / before
        format, step = "int4", _spread(weight.scale_and_zero[..., 0].T, weight.shape)
    else:
        raise UnknownFormat(tensor)
    bias = _optional(getattr(part, "bias", None))
    return QuantisedLayer(name, kind, format, plain(values), step, bias, input=activations, input_scale=before)


def read_torch_ao(name: str, part: Any) -> QuantisedLayer:
    """What `torch.ao.quantization.quantize_dynamic` makes of a linear layer or an embedding."""
    is_linear = type(part) is torch.ao.nn.quantized.dynamic.Linear
    if not (is_linear or type(part) is torch.ao.nn.quantized.Embedding):
        raise UnknownFormat(f"{'dynamic' if 'dynamic' in type(part).__module__ else 'static'} {type(part).__name__}")
    if not (weight := part.weight()).is_quantized:
        raise UnknownWidth("packed float16")
    whole = weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
    step = _spread(torch.tensor(weight.q_scale()) if whole else weight.q_per_channel_scales(), weight.shape)
    if not is_linear:
        return QuantisedLayer(
            name, "embedding", "int4" if weight.dtype == torch.quint4x2 else "int8", _table(part), step
        )
    # It leaves out one bit, so that kernels without VNNI do not saturate.
    activations = Quantiser(0, 255 if torch.backends.quantized.engine == "qnnpack" else 127)
    return QuantisedLayer(name, "linear", "int8", weight.dequantize(), step, _optional(part.bias()), input=activations)


def _table(embedding: Any) -> Tensor:
    return plain(embedding(torch.arange(embedding.num_embeddings)))


def _compressed_input(part: Any, numbers: Any) -> Quantiser:
    if numbers.num_bits != 8 or numbers.strategy not in ("token", "tensor"):
        raise UnknownFormat(f"{numbers.type}{numbers.num_bits} activations for each {numbers.strategy}")
    scale = None if numbers.dynamic else _single(part.input_scale)
    if numbers.type == "float":
        return _float8_input(torch.float8_e4m3fn, numbers.strategy == "token", scale)
    zero = None if numbers.dynamic else _single(getattr(part, "input_zero_point", None))
    return Quantiser(-128, 127, scale, 0.0 if zero is None else zero, numbers.symmetric, numbers.strategy == "token")


def read_compressed(name: str, part: Any) -> QuantisedLayer:
    scheme, kind = part.quantization_scheme, kind_of(part)
    numbers = scheme.weights
    if kind is None or numbers is None or scheme.output_activations:
        raise UnknownFormat(f"quantised activations in {type(part).__name__}")
    if numbers.type != "int" and (numbers.type, numbers.num_bits) != ("float", 8):
        raise UnknownWidth(f"{numbers.type}{numbers.num_bits}")
    format: Format = "fp8" if numbers.type == "float" else _integer_format(numbers.num_bits)
    if part.quantization_status == "compressed":
        importlib.import_module("compressed_tensors.compressors").decompress_module(part := copy.deepcopy(part))
    rounded = importlib.import_module("compressed_tensors.quantization").forward_quantize
    weight, groups = plain(rounded(part, part.weight, "weight", numbers)), getattr(part, "weight_g_idx", None)
    step = _spread(part.weight_scale if groups is None else part.weight_scale[:, groups], weight.shape)
    if format == "fp8":
        step = step * float8_steps((weight / step).nan_to_num().to(torch.float8_e4m3fn))
    activations = scheme.input_activations and _compressed_input(part, scheme.input_activations)
    return QuantisedLayer(name, kind, format, weight, step, _optional(getattr(part, "bias", None)), input=activations)


def _torchao_recipe(names: list[str], classes: list[str]) -> str:
    spelt = " | ".join(f"torch.nn.{name}" for name in classes)
    return f"filter_fn=lambda module, name: isinstance(module, {spelt}) and name not in {names}"


def _torch_ao_recipe(names: list[str], classes: list[str]) -> str:
    settings = {"Linear": "default_dynamic_qconfig", "Embedding": "float_qparams_weight_only_qconfig"}
    entries = [f"torch.nn.{name}: torch.ao.quantization.{settings[name]}" for name in classes]
    return f"qconfig_spec={{{', '.join([*entries, *(f'{name!r}: None' for name in names)])}}}"


@dataclass(frozen=True)
class Library:
    read: Callable[[str, Any], QuantisedLayer]
    recipe: Callable[[list[str], list[str]], str]
    """From the names of all the layers to leave in float, and those of the classes that are quantised."""


LIBRARIES = {
    "torchao": Library(read_torchao, _torchao_recipe),
    "torch.ao": Library(read_torch_ao, _torch_ao_recipe),
    "compressed-tensors": Library(read_compressed, lambda names, _: f"ignore={names}"),
}
