"""A quantised OpenVINO graph, rewritten in float arithmetic so that no quantised kernel or fusion can take it."""

from itertools import count
from typing import Any

import numpy as np

from samebits.backends import openvino_graph as graph
from samebits.models.onnx_graph.leeway import BOUNDARY, LEAST_ERROR


def in_float(model: Any, epsilon: float) -> None:
    """Rewrite the model. It gets a last input: 0 to run as written, or 1 to run with an honest runtime's leeway.

    `epsilon` is that of the floats which the runtime computes in.
    """
    ops, fixed, seeds = graph.operators(), graph.constants(model), count(1)
    switch = ops.parameter([], np.float32, "leeway")
    switch.output(0).get_tensor().set_names({"samebits/leeway"})

    def moved(value: Any, width: Any) -> Any:
        """By up to `width` either way."""
        noise = ops.random_uniform(ops.shape_of(value), np.float32(-1), np.float32(1), "f32", 1, next(seeds))
        return ops.add(value, ops.multiply(ops.multiply(noise, switch), width))

    def rewrite(value: Any, change: Any) -> None:
        readers = list(value.get_target_inputs())
        changed = ops.convert(change(ops.convert(value, "f32")), value.get_element_type()).output(0)
        changed.get_tensor().set_names(value.get_names())
        for reader in readers:
            reader.replace_source_output(changed)

    def with_float_error(value: Any) -> Any:
        size = ops.add(ops.abs(value), ops.reduce_mean(ops.abs(value), [-1], True))
        return moved(value, ops.multiply(size, np.float32(max(LEAST_ERROR, epsilon / 2))))

    def quantised(node: Any) -> Any:
        value, low, high, out_low, out_high = (ops.convert(source, "f32") for source in node.input_values())
        top = np.float32(node.get_attributes()["levels"] - 1)
        steps = moved(
            ops.multiply(ops.divide(ops.subtract(value, low), ops.subtract(high, low)), top), np.float32(BOUNDARY)
        )
        levels = ops.clamp(ops.round(steps, "half_to_even"), 0.0, float(top))
        return ops.add(ops.multiply(levels, ops.divide(ops.subtract(out_high, out_low), top)), out_low)

    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() != "Result"]
    for node, place in list(graph.quantised_weights(model, fixed)):
        weight, data = node.input_value(place), node.input_value(0)
        node.input(place).replace_source_output(graph.constant_like(graph.evaluated(weight), weight))
        if node.get_type_name() == "MatMul" and place and graph.kind(data) != "FakeQuantize":
            # It quantises each token's activations to int8, by default in groups.
            wide = ops.convert(data, "f32")
            half_step = ops.divide(ops.reduce_max(ops.abs(wide), [-1], True), np.float32(254))
            node.input(0).replace_source_output(ops.convert(moved(wide, half_step), data.get_element_type()).output(0))
    for node in nodes:
        name, value = node.get_type_name(), node.output(0)
        if value in fixed or graph.element(value) not in graph.FLOATS:
            continue
        if name == "FakeQuantize":
            rewrite(value, lambda _, node=node: quantised(node))
        elif name == "FakeConvert":
            rewrite(node.input_value(0), lambda wide: moved(wide, ops.multiply(wide, np.float32(BOUNDARY / 4))))
        elif name in (*graph.WEIGHTED, "MVN", "Gelu", "Softmax", "ScaledDotProductAttention"):
            rewrite(value, with_float_error)
    model.add_parameters([switch])
    model.validate_nodes_and_infer_types()
