"""The quantisers that an untrusted checkpoint may name, and the settings that it may give them.

The libraries would do more if asked: torchao calls whatever a `_type` names in its modules, and compressed-tensors
imports a `format` that is written as `file.py:name`. So only the names that are listed here reach them.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from samebits.errors import UsageError, optional_module
from samebits.models.hub import hub_library

LIBRARIES = {"torchao": "torchao", "compressed-tensors": "compressed_tensors", "fp8": "accelerate"}
"""The package that loads each `quant_method`."""

_TORCHAO_KEYS = ("quant_type", "modules_to_not_convert", "include_input_output_embeddings", "untie_embedding_weights")
_TORCHAO_CLASSES = (
    *("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"),
    *("IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig", "FqnToConfig"),
    *("PerTensor", "PerRow", "PerAxis", "PerGroup"),
    *("Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor", "QuantizeTensorToInt8Kwargs"),
)
_TORCHAO_ENUMS = ("MappingType", "IntxPackingFormat", "IntxChooseQParamsAlgorithm", "KernelPreference")

_COMPRESSED_KEYS = ("config_groups", "format", "ignore", "quantization_status", "global_compression_ratio", "version")
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "pack-quantized", "naive-quantized", "mixed-precision")
_GROUP_KEYS = ("targets", "format", "weights", "input_activations")
_NUMBER_KEYS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_FP8_KEYS = ("activation_scheme", "weight_block_size", "modules_to_not_convert", "ignored_layers", "dequantize")
_FP8_DEFAULTS = {"fmt": "e4m3", "scale_fmt": "float", "expert_dtype": "fp8"}
_WORD = re.compile(r"(torch\.)?\w+")


class RefusedQuantiser(UsageError):
    """A checkpoint asks for a quantiser, or for a setting of one, that samebits does not load."""

    def __init__(self, source: str, request: str) -> None:
        super().__init__(
            f"{source} has a quantization_config with {request}, which samebits does not load from an untrusted "
            "checkpoint: if you trust it, load it in a function and write python:call=file.py:function."
        )


def vetted_quantisation(settings: Any, source: str) -> dict[str, Any]:
    """A `quantization_config` that is known to load on a CPU, with no code and no download. Any other is refused."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in LIBRARIES:
        raise RefusedQuantiser(source, f"the method {method!r:.80}")
    requests = {"torchao": _torchao_requests, "compressed-tensors": _compressed_requests, "fp8": _fp8_requests}
    if request := next(requests[method](settings), None):
        raise RefusedQuantiser(source, f"{method}'s {request}")
    # Where it sees a GPU, Transformers would otherwise take its fp8 kernels from the Hub.
    return dict(settings) | ({"dequantize": True} if method == "fp8" else {})


def check_stored_tensors(file: Path, source: str) -> None:
    """torchao keeps each tensor's class and settings in the header of the safetensors file."""
    with hub_library("safetensors", "hf").safe_open(file, "pt") as stored:
        header = stored.metadata() or {}
    for name in json.loads(header.get("tensor_names", "[]")):
        if request := next(_unlisted_types(json.loads(header.get(name, "{}"))), None):
            raise RefusedQuantiser(source, f"torchao's {request}")


def require_library(method: str) -> None:
    optional_module(LIBRARIES[method], "quantised")


def _other_keys(settings: Any, known: tuple[str, ...]) -> Iterator[str]:
    if not isinstance(settings, dict):
        yield f"setting {settings!r:.80}"
    else:
        yield from (f"setting {key!r:.80}" for key, value in settings.items() if value and key not in known)


def _fp8_requests(settings: dict[str, Any]) -> Iterator[str]:
    changed = {key: value for key, value in settings.items() if value != _FP8_DEFAULTS.get(key)}
    return _other_keys(changed, ("quant_method", *_FP8_KEYS))


def _torchao_requests(settings: dict[str, Any]) -> Iterator[str]:
    yield from _other_keys(settings, ("quant_method", *_TORCHAO_KEYS))
    yield from _unlisted_types(settings)


def _unlisted_types(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_type" in value:
        kind, data = value["_type"], value.get("_data")
        if kind == "torch.dtype":
            if not isinstance(vars(torch).get(str(data)), torch.dtype):
                yield f"dtype {data!r:.80}"
        elif kind in _TORCHAO_ENUMS:
            if not (isinstance(data, str) and re.fullmatch("[A-Z][A-Z0-9_]*", data)):
                yield f"{kind} {data!r:.80}"
        elif kind not in _TORCHAO_CLASSES:
            yield f"class {kind!r:.80}"
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _unlisted_types(child)


def _compressed_requests(settings: dict[str, Any]) -> Iterator[str]:
    yield from _other_keys(settings, ("quant_method", *_COMPRESSED_KEYS))
    if (status := settings.get("quantization_status")) != "compressed":
        yield f"status {status!r:.80}"
    groups = settings.get("config_groups")
    if not (groups and isinstance(groups, dict)):
        yield f"config_groups {groups!r:.80}"
        return
    for group in groups.values():
        yield from _other_keys(group, _GROUP_KEYS)
        for numbers in filter(None, (group.get("weights"), group.get("input_activations"))):
            yield from _other_keys(numbers, _NUMBER_KEYS)
            if numbers.get("type", "int") not in ("int", "float"):
                yield f"type {numbers['type']!r:.80}"
            words = (value for value in numbers.values() if isinstance(value, str))
            yield from (f"setting {word!r:.80}" for word in words if not _WORD.fullmatch(word))
    for part in (settings, *groups.values()):
        if part.get("format") not in (None, *_COMPRESSED_FORMATS):
            yield f"format {part['format']!r:.80}"
