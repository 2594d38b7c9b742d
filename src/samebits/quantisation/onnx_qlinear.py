"""Write QLinear operators as what they stand for: a float operator between DequantizeLinear and QuantizeLinear."""

from collections.abc import Iterable, Iterator
from typing import Any

from samebits.quantisation.onnx_graph import attributes, inputs_of, make_node

_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


def as_qdq(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield from _expanded(node) or [node]


def _expanded(node: Any) -> list[Any]:
    op_type = "Gemm" if node.op_type == "QGemm" else node.op_type.removeprefix("QLinear")
    if op_type == node.op_type or attributes(node).get("channels_last"):
        return []
    given, settings = inputs_of(node, max(12, len(node.input))), attributes(node)
    plain, bias, weight_axis = [], "", 0
    if op_type in ("Conv", "MatMul", "Add", "Mul"):
        operands, result, bias = [given[0:3], given[3:6]], given[6:8], given[8]
        weight_axis = 0 if op_type == "Conv" else -1
    elif op_type == "Gemm":
        operands, bias, result = [given[0:3], given[3:6]], given[6], given[7:9]
        weight_axis = 0 if settings.get("transB") else 1
    elif op_type in _UNARY:
        operands, result = [given[0:3]], given[3:5]
    elif op_type == "Concat":
        operands, result = [given[start : start + 3] for start in range(2, len(node.input), 3)], given[:2]
    elif op_type == "Where":
        plain, operands, result = given[:1], [given[1:4], given[4:7]], given[7:9]
    else:
        return []
    output = node.output[0]
    floats = [f"{output}/operand {place}" for place in range(len(operands))]
    nodes = [
        make_node("DequantizeLinear", list(filter(None, operand)), [name], axis=weight_axis)
        for operand, name in zip(operands, floats, strict=True)
    ]
    if bias:
        floats.append(f"{output}/bias")
        nodes += [
            make_node("Mul", [given[1], given[4]], [f"{output}/bias scale"]),
            make_node("DequantizeLinear", [bias, f"{output}/bias scale"], floats[-1:], axis=0),
        ]
    settings = {key: value for key, value in settings.items() if key not in ("channels_last", "opset")}
    if op_type == "Gemm":
        settings["beta"] = settings.get("alpha", 1.0)
    unrounded = f"{output}/float" if result[0] else output
    nodes.append(make_node(op_type, [*plain, *floats], [unrounded], node.name.removesuffix("_quant"), **settings))
    return nodes + [make_node("QuantizeLinear", [unrounded, *filter(None, result)], [output])] * bool(result[0])
