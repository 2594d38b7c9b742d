"""Mistakes to plant in one layer of a file from ONNX Runtime's quantisers."""

import numpy as np
import onnx
from onnx import numpy_helper


class Layer:
    """The layer whose node had this name before it was quantised."""

    def __init__(self, file, name):
        self.model = onnx.load(file)
        nodes = self.nodes = self.model.graph.node
        self.stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.maker = {output: node for node in nodes for output in node.output}
        self.node = node = next(
            node for node in nodes if node.name in (name, *(name + s for s in ("_quant", "_Q4", "_Q8")))
        )
        if node.op_type == "MatMulNBits":
            self.scale, self.zero = [*node.input, ""][2:4]
        elif node.op_type.endswith("Integer"):
            self.scale, self.zero = node.input[3].replace("_zero_point", "_scale"), node.input[3]
        elif node.op_type.startswith("Q"):
            self.scale, self.zero = node.input[4:6]
        else:
            self.scale, self.zero = self.maker[node.input[1]].input[1:3]

    def change(self, name, function):
        values = numpy_helper.to_array(self.stored[name])
        self.stored[name].CopyFrom(numpy_helper.from_array(np.asarray(function(values)).astype(values.dtype), name))

    def next_node(self, node, op_types):
        while node.op_type not in op_types:
            node = next(other for other in self.nodes if node.output[0] in other.input)
        return node


def scales(layer, factor=1.25):
    layer.change(layer.scale, lambda values: values * factor)


def small_scales(layer):
    scales(layer, 0.75)


def one_scale(layer):
    layer.change(
        layer.scale, lambda values: values * (1 + (np.arange(values.size) == values.argmax()).reshape(values.shape))
    )


def shifted_scales(layer):
    """Each group or channel gets its neighbour's."""
    layer.change(layer.scale, lambda values: np.roll(values, 1))


def zero_point(layer):
    # Both halves of a byte, where it holds two.
    layer.change(layer.zero, lambda values: values ^ 0x11 if layer.node.op_type == "MatMulNBits" else values + 2)


def negated(layer):
    scales(layer, -1)


def swapped_halves(layer):
    """Of each byte that holds two levels."""
    layer.change(layer.node.input[1], lambda values: values >> 4 | values << 4)


def other_layout(layer):
    layer.change(layer.node.input[1], lambda values: values.T.reshape(values.shape))


def other_signedness(layer):
    layer.change(layer.node.input[1], lambda values: values ^ 128)


def zero_bias(layer):
    node = layer.node
    if node.op_type in ("Conv", "Gemm"):
        name = layer.maker[node.input[2]].input[0]
    elif node.op_type in ("QLinearConv", "QGemm"):
        name = node.input[8 if node.op_type == "QLinearConv" else 6]
    else:
        names = layer.next_node(node, ("Add",)).input
        sources = (*names, *(layer.maker[name].input[0] for name in names if name in layer.maker))
        name = next(name for name in sources if name in layer.stored)
    layer.change(name, np.zeros_like)


def no_bias(layer):
    if layer.node.op_type in ("Conv", "Gemm", "QLinearConv"):
        del layer.node.input[-1]
        return
    adding = layer.next_node(layer.node, ("Add",))
    product = next(name for name in adding.input if name in layer.maker and layer.maker[name].op_type != "Reshape")
    adding.CopyFrom(onnx.helper.make_node("Identity", [product], adding.output))


def narrow_output(layer):
    """Its output's range is an eighth of what calibration found."""
    is_fused = layer.node.op_type.startswith("QLinear")
    name = layer.node.input[6] if is_fused else layer.next_node(layer.node, ("QuantizeLinear",)).input[1]
    layer.change(name, lambda values: values / 8)


def planted(file, name, mistake, target=None):
    layer = Layer(file, name)
    mistake(layer)
    onnx.save(layer.model, target := target or file.with_name(f"{mistake.__name__}-{file.name}"))
    return target
