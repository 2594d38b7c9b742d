"""Models quantised by NNCF, and mistakes planted in its files."""

import os
import uuid
import warnings

import numpy as np

from samebits.backends import openvino_graph as graph
from samebits.backends.openvino import load_openvino


def load_nncf():
    """With its telemetry off."""
    os.environ["NNCF_CI"] = "1"
    load_openvino()
    import nncf

    nncf.disable_logging()
    return nncf


def saved(model, folder):
    load_openvino().save_model(model, file := folder / f"{uuid.uuid4().hex[:8]}.xml")
    return file


def nncf_quantised(source, way, x=None, **settings):
    """An IR beside the ONNX file `source`: static, smooth, fp8, or the name of a mode of weight compression."""
    nncf, model = load_nncf(), load_openvino().convert_model(source)
    data = None if x is None else nncf.Dataset([part.numpy() for part in x.split(8)])
    ways = {"static": {}, "smooth": {"model_type": nncf.ModelType.TRANSFORMER}, "fp8": {"mode": "fp8_e4m3"}}
    with warnings.catch_warnings(action="ignore"):
        if way in ways:
            return saved(nncf.quantize(model, data, **ways[way], **settings), source.parent)
        data = data if settings.keys() & {"awq", "scale_estimation", "gptq"} else None
        mode = nncf.CompressWeightsMode(way)
        return saved(nncf.compress_weights(model, mode=mode, dataset=data, **settings), source.parent)


def planted(file, layer, mistake):
    """A copy of the IR with a mistake in the layer of that name: scales, groups, zero or bias."""
    model = load_openvino().Core().read_model(file)
    (node,) = (node for node in model.get_ordered_ops() if node.get_friendly_name() == layer)
    if mistake == "bias":
        while node.get_type_name() != "Add":
            node = next(
                r.get_node() for r in node.output(0).get_target_inputs() if r.get_node().get_type_name() != "ShapeOf"
            )
        term = next(term for term in node.inputs() if term.get_partial_shape().is_static)
        term.replace_source_output(graph.constant_like(np.zeros(list(term.get_shape())), term.get_source_output()))
        return saved(model, file.parent)
    node = node.input_value(node.get_type_name() != "Gather").get_node()
    while node.get_type_name() != ("Subtract" if mistake == "zero" else "Multiply"):
        node = node.input_value(0).get_node()
    values = graph.evaluated(node.input_value(1))
    changed = {"scales": values * 1.25, "groups": np.roll(values, 1), "zero": values + 2}[mistake]
    node.input(1).replace_source_output(graph.constant_like(changed, node.input_value(1)))
    return saved(model, file.parent)
