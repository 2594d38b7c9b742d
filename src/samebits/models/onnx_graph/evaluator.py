"""ONNX's own reference evaluator, for the operators and settings that have no PyTorch form here.

It sits behind a PyTorch operator, so the float64 run widens its arguments as it does any other's. It has no gradient.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import optional_module
from samebits.models.onnx_graph.reading import from_array, to_array

_SUMMING = {"Attention", "AveragePool", "Conv", "ConvTranspose", "DeformConv", "DFT", "GridSample", "GRU", "LSTM"}
_SUMMING |= {"Resize", "RNN", "RoiAlign", "STFT"}
"""Their error follows the size of the whole result, and not of each element."""


@lru_cache(4096)
def _evaluator(content: str, opset: int) -> tuple[Any, Any]:
    node = optional_module("onnx", "onnx").NodeProto.FromString(bytes.fromhex(content))
    reference = optional_module("onnx.reference", "onnx")
    graph = optional_module("onnx.helper", "onnx").make_graph([node], "node", [], [])
    for ports, names in ((graph.input, node.input), (graph.output, node.output)):
        for name in filter(None, names):
            ports.add(name=name)
    return node, reference.ReferenceEvaluator(graph, opsets={"": opset, "ai.onnx.ml": 3})


def _run(inputs: list[Tensor], content: str, opset: int) -> list[Tensor]:
    node, evaluator = _evaluator(content, opset)
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, dict(zip(filter(None, node.input), map(to_array, inputs), strict=True)))
    return [from_array(each) for each in outputs]


for _name in ("samebits::onnx_node", "samebits::onnx_sum"):
    torch.library.define(_name, "(Tensor[] inputs, str node, int opset) -> Tensor[]")
    torch.library.impl(_name, "CompositeExplicitAutograd", _run)


def evaluate(op_type: str, content: str, opset: int, inputs: list[Tensor]) -> list[Tensor]:
    """The outputs that the node names. `content` is the node, serialised, in hexadecimal."""
    operator = torch.ops.samebits.onnx_sum if op_type in _SUMMING else torch.ops.samebits.onnx_node
    outputs: list[Tensor] = operator([each.detach() for each in inputs], content, opset)
    return outputs
