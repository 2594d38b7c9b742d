"""Read and rewrite the graph of an OpenVINO IR file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits.backends.openvino import load_openvino

FLOATS = ("f64", "f32", "f16", "bf16")
WEIGHTED = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData")


def operators() -> Any:
    return load_openvino().opset13


def kind(value: Any) -> str:
    """The operator that gives this value, which is a node's output."""
    return str(value.get_node().get_type_name())


def element(value: Any) -> str:
    return str(value.get_element_type().get_type_name())


def sources(value: Any) -> list[Any]:
    return list(value.get_node().input_values())


def constants(model: Any) -> set[Any]:
    """The values that do not depend on the model's inputs or state."""
    found: set[Any] = set()
    for node in model.get_ordered_ops():
        given = node.input_values()
        fixed = given and found.issuperset(given) and node.get_type_name() not in ("ReadValue", "RandomUniform")
        if fixed or node.get_type_name() == "Constant":
            found.update(node.outputs())
    return found


def is_quantised(constant: Any) -> bool:
    """Whether a constant comes from values of 8 bits or fewer."""
    if kind(constant) == "Constant":
        return element(constant) != "boolean" and constant.get_element_type().bitwidth <= 8
    return kind(constant) in ("FakeQuantize", "FakeConvert") or any(map(is_quantised, sources(constant)))


def quantised_weights(model: Any, fixed: set[Any]) -> Iterator[tuple[Any, int]]:
    """Each node that takes dequantised constants along with the model's data, and the place of such an input."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "Result" and node.output(0) not in fixed:
            for place, value in enumerate(node.input_values()):
                if value in fixed and element(value) in FLOATS and is_quantised(value):
                    yield node, place


def evaluated(constant: Any) -> Any:
    """A constant as a float32 array, by OpenVINO's reference implementation and not by the kernels under test."""
    library = load_openvino()
    if kind(constant) == "Constant" and element(constant) in ("f32", "f16", "i8", "u8", "i32", "i64"):
        return constant.get_node().data.astype(np.float32)
    values = library.Tensor(library.Type.f32, constant.get_shape())
    cast = operators().convert(constant, "f32")
    if not library.Model([cast], []).evaluate([values], []):
        raise NotImplementedError(f"OpenVINO has no reference for {kind(constant)}")
    return np.array(values.data)


def constant_like(values: Any, like: Any) -> Any:
    wide = operators().constant(np.asarray(values, np.float32, order="C"))
    return (wide if element(like) == "f32" else operators().convert(wide, like.get_element_type())).output(0)
