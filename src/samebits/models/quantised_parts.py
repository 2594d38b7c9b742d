"""Recognise the parts of a module that a quantisation library has converted, without importing the library."""

from torch import nn

from samebits.errors import UsageError

DEQUANTISED_FROM = "_samebits_dequantised_from"
"""The attribute that holds the format of a checkpoint whose layers were loaded as plain floats."""
_LIBRARIES = {
    "torchao.": "torchao",
    "torch.ao.nn.quantized.": "torch.ao",
    "torch.ao.nn.intrinsic.quantized.": "torch.ao",
    "bitsandbytes.": "bitsandbytes",
    "optimum.quanto.": "quanto",
    "hqq.": "HQQ",
    "gptqmodel.": "GPTQModel",
    "awq.": "AutoAWQ",
}
_FLOAT_PARTS = ("FloatFunctional", "FXFloatFunctional")
"""They lie in torch.ao's package, and a float model has them before it is converted."""


def _library_of(thing: object) -> str | None:
    place = f"{type(thing).__module__}."
    return next((library for prefix, library in _LIBRARIES.items() if place.startswith(prefix)), None)


def quantiser_of(part: nn.Module) -> str | None:
    """The library that converted this module itself or one of its own weights, if one did."""
    if getattr(part, "quantization_scheme", None) is not None:
        return "compressed-tensors"
    if type(part).__name__ in _FLOAT_PARTS:
        return None
    return next(filter(None, map(_library_of, (part, *part.parameters(recurse=False)))), None)


def quantised_parts(module: nn.Module) -> dict[str, nn.Module]:
    """The converted modules by name, without those that lie inside one."""
    found: dict[str, nn.Module] = {}
    inside: set[nn.Module] = set()
    for name, part in module.named_modules():
        if part not in inside and quantiser_of(part):
            found[name] = part
            inside.update(part.modules())
    return found


def dequantised_from(module: nn.Module) -> str | None:
    return next((vars(part)[DEQUANTISED_FROM] for part in module.modules() if DEQUANTISED_FROM in vars(part)), None)


def not_a_model(name: str, quantiser: object, spelling: str) -> UsageError:
    return UsageError(
        f"{name} is quantised by {quantiser}, so it cannot be its own reference: give the float model as MODEL, "
        f"and this one as a backend with {spelling}."
    )


def require_float(module: nn.Module, name: str, source: str | None) -> None:
    part = next(iter(quantised_parts(module).values()), None)
    if part is not None:
        spelling = f"python:call={source}" if source else "Backend.from_callable(module)"
        raise not_a_model(name, quantiser_of(part), spelling)
