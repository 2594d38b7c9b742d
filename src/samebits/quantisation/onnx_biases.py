"""Integer kernels add a quantised bias to their sums as it is, so its scale must be the product of theirs."""

from pathlib import Path

import torch

from samebits.models.onnx_graph.reading import load_sidecars, read_model
from samebits.quantisation.onnx_graph import OnnxGraph


def with_other_bias_scale(file: Path) -> str | None:
    """The name of the first node whose bias has another scale. Fused and unfused runs of it differ."""
    load_sidecars(model := read_model(file), file.parent)
    graph = OnnxGraph(model, model.graph.node)
    for node in (node for node in graph.nodes if node.op_type in ("Conv", "Gemm") and len(node.input) == 3):
        restorings = [graph.made_by(name, "DequantizeLinear") for name in node.input]
        if all(restorings) and all(graph.is_constant(restoring.input[1]) for restoring in restorings):
            x, weight, bias = (graph.constant(restoring.input[1]).values.flatten() for restoring in restorings)
            if len(x) == 1 and len(weight) in (1, len(bias)) and not torch.allclose(x * weight, bias, 1e-2, 0):
                return str(node.name or node.output[0])
    return None
