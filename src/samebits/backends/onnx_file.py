"""Inspect a user's ONNX file before a runtime opens it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from samebits import floats
from samebits.errors import UsageError, brief, optional_module

_QUANTISED = ("DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "MatMulNBits", "QLinear")


def _messages(message: Any) -> Iterator[Any]:
    """The message and every one inside it, since tensors also sit in subgraphs, attributes and functions."""
    yield message
    if message.DESCRIPTOR.name == "TensorProto":
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(child)


def check_file(path: Path, asked: torch.dtype) -> str | None:
    """Refuse weights outside the file's folder. Returns the remedies if the file has less precision than asked."""
    onnx = optional_module("onnx", "onnx")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise UsageError(f"{path} is not an ONNX model ({brief(error)}): export it again.") from None
    if not model.graph.output:
        raise UsageError(f"{path} holds no ONNX graph: export it again.")
    halves = {onnx.TensorProto.FLOAT16: torch.float16, onnx.TensorProto.BFLOAT16: torch.bfloat16}
    lowest = None
    for part in _messages(model):
        if isinstance(part, onnx.NodeProto) and part.op_type.startswith(_QUANTISED):
            lowest = torch.int8
        if isinstance(part, onnx.TensorProto):
            if len(part.dims) > 1 and lowest is None:
                lowest = halves.get(part.data_type)
            for location in (entry.value for entry in part.external_data if entry.key == "location"):
                sidecar = path.parent / location
                # The Hub's cache links a model and its sidecar into one other folder.
                folders = (path.parent.resolve(), path.resolve().parent)
                if not any(sidecar.resolve().is_relative_to(folder) for folder in folders) or not sidecar.is_file():
                    raise UsageError(f"{path} keeps weights in {location!r}: put that file inside the model's folder.")
    if lowest is None or asked == torch.int8:
        return None
    if lowest != torch.int8 and floats.epsilon(lowest) <= floats.epsilon(asked):
        return None
    return (
        f"{floats.dtype_name(lowest)} in place of {floats.dtype_name(asked)}: raise it by exporting again, "
        f"or declare it with dtype={floats.dtype_option(lowest)}."
    )
