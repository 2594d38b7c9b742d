"""Read a user's ONNX file. Its weights may lie beside it, and nowhere else."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError, brief, optional_module
from samebits.models.onnx_graph.narrow import NARROW

DTYPES = {
    1: torch.float32,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
    9: torch.bool,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    12: torch.uint32,
    13: torch.uint64,
}
"""By ONNX's number for each."""
TEXT = 8
_QUANTISED = (
    "DequantizeLinear",
    "MatMulInteger",
    "ConvInteger",
    "MatMulNBits",
    "QLinear",
    "DynamicQuantize",
    "QGemm",
    "QAttention",
    "QEmbedLayerNormalization",
    "GatherBlockQuantized",
)


def messages(message: Any, kind: str) -> Iterator[Any]:
    """Every message of a kind inside this one, since tensors also sit in subgraphs, attributes and functions."""
    if message.DESCRIPTOR.name == kind:
        yield message
    if message.DESCRIPTOR.name in ("TensorProto", "ValueInfoProto"):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from messages(child, kind)


def is_quantised(model: Any) -> bool:
    return any(node.op_type.startswith(_QUANTISED) for node in messages(model, "NodeProto"))


def read_model(path: Path) -> Any:
    """The model without its sidecar's content, once that is known to lie inside the model's folder."""
    onnx = optional_module("onnx", "onnx")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise UsageError(f"{path} is not an ONNX model ({brief(error)}): export it again.") from None
    if not model.graph.output:
        raise UsageError(f"{path} holds no ONNX graph: export it again.")
    # The Hub's cache links a model and its sidecar into one other folder.
    folders = (path.parent.resolve(), path.resolve().parent)
    entries = (entry for tensor in messages(model, "TensorProto") for entry in tensor.external_data)
    for location in {entry.value for entry in entries if entry.key == "location"}:
        sidecar = path.parent / location
        if not any(sidecar.resolve().is_relative_to(folder) for folder in folders) or not sidecar.is_file():
            raise UsageError(f"{path} keeps weights in {location!r}: put that file inside the model's folder.")
    return model


def load_sidecars(model: Any, folder: Path) -> None:
    for tensor in (each for each in messages(model, "TensorProto") if each.external_data):
        place = {entry.key: entry.value for entry in tensor.external_data}
        sidecar, offset = folder / place["location"], int(place.get("offset", 0))
        length = int(place.get("length", sidecar.stat().st_size - offset))
        if min(offset, length) < 0 or offset + length > sidecar.stat().st_size:
            raise UsageError(f"{sidecar} ends before the weights of {tensor.name}: copy or export it again.")
        with sidecar.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def opsets_of(model: Any) -> dict[str, int]:
    """The version of each domain. The default one is named by the empty string."""
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def read_tensor(tensor: Any) -> Any:
    """A TensorProto of numbers as a tensor, or one of text as a NumPy array."""
    values = optional_module("onnx.numpy_helper", "onnx").to_array(tensor)
    if tensor.data_type in NARROW:
        return from_array(values.astype(np.float32)).to(NARROW[tensor.data_type].held_as)
    return values.astype(object) if tensor.data_type == TEXT else from_array(values)


def from_array(values: Any) -> Tensor:
    """Text, such as class labels, becomes one integer for each string: equal strings give equal integers."""
    values = np.array(values, order="C")
    if values.dtype.kind in "OU":
        digests = [hashlib.blake2b(text.encode(), digest_size=6).hexdigest() for text in values.flat]
        return torch.tensor([int(digest, 16) for digest in digests], dtype=torch.long).view(values.shape)
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_array(values: Tensor) -> Any:
    if values.dtype != torch.bfloat16:
        return values.numpy(force=True)
    return values.view(torch.int16).numpy(force=True).view(optional_module("ml_dtypes", "onnx").bfloat16)
