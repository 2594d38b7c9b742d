"""ONNX's own reference evaluator, for operators that have no PyTorch form here. It has no gradient.

It is wrong in places, and silently so. It is used only for the operators, opsets and settings listed here, on which
benchmarks/onnx_variations.py has it agree with ONNX Runtime, or which only the newest opsets have.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import optional_module
from samebits.models.onnx_graph.reading import from_array, to_array
from samebits.models.onnx_graph.table import at_least_single, with_error

_NEWEST_OPSET = 29
_SUMMING = {"Col2Im", "DeformConv", "Det", "DFT", "STFT"}
"""Their error follows the size of the whole result, and not of each element."""
_MOVING = {"ReverseSequence", "TensorScatter"}
_DISCRETE = {"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "DequantizePacked", "MelWeightMatrix"}
_DISCRETE |= {"NonMaxSuppression", "TfIdfVectorizer", "Unique"}
"""They are defined on their inputs' own bits, which the float64 run must not widen."""
_ON_INTEGERS = {"Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def is_trusted(name: str, opset: int, attributes: Mapping[str, Any], inputs: list[Any]) -> bool:
    if not 7 <= opset <= _NEWEST_OPSET or not all(value is None or isinstance(value, Tensor) for value in inputs):
        return False
    if name in _ON_INTEGERS:
        return not any(value.is_floating_point() for value in inputs)
    if name == "TfIdfVectorizer" and attributes["mode"] != "TF":
        # It and ONNX Runtime look a weight up by different indices.
        places = attributes["ngram_indexes"]
        return "weights" in attributes and places == list(range(len(places)))
    return name in _SUMMING | _MOVING | _DISCRETE


@lru_cache(4096)
def _evaluator(content: str, opset: int) -> tuple[Any, Any]:
    node = optional_module("onnx", "onnx").NodeProto.FromString(bytes.fromhex(content))
    node.domain = ""
    graph = optional_module("onnx.helper", "onnx").make_graph([node], "node", [], [])
    for ports, names in ((graph.input, node.input), (graph.output, node.output)):
        for name in filter(None, names):
            ports.add(name=name)
    return node, optional_module("onnx.reference", "onnx").ReferenceEvaluator(graph, opsets={"": opset})


def _run(inputs: list[Tensor], content: str, opset: int) -> list[Tensor]:
    node, evaluator = _evaluator(content, opset)
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, dict(zip(filter(None, node.input), map(to_array, inputs), strict=True)))
    return [from_array(output) for output in outputs]


# Behind a PyTorch operator, the float64 run widens its arguments as it does any other's.
for _name in ("samebits::onnx_node", "samebits::onnx_sum"):
    torch.library.define(_name, "(Tensor[] inputs, str node, int opset) -> Tensor[]")
    torch.library.impl(_name, "CompositeExplicitAutograd", _run)


def _with_chirp_error(
    spectrum: Tensor, name: str, opset: int, attributes: Mapping[str, Any], inputs: list[Any]
) -> Tensor:
    """A length that is no power of two needs Bluestein's algorithm, whose angles, and their rounding, grow with it."""
    signal, second, third, fourth = (inputs + [None] * 3)[:4]
    if name == "STFT":
        length = len(third) if fourth is None else int(fourth)
    elif second is None:
        axis = attributes.get("axis", 1 if opset < 20 else -2) if third is None else int(third)
        length = max(signal.shape[axis], spectrum.shape[axis])
    else:
        length = int(second)
    if length.bit_count() == 1 or not spectrum.numel():
        return spectrum
    typical = np.sqrt(np.square(to_array(spectrum).astype(np.float64)).mean((-2, -1), keepdims=True))
    epsilon = torch.finfo(at_least_single(spectrum).dtype).eps
    return with_error(spectrum, np.broadcast_to(typical * epsilon * length, spectrum.shape))


def evaluate(
    name: str, content: bytes, opset: int, attributes: Mapping[str, Any], inputs: list[Any], single: torch.dtype
) -> list[Tensor | None]:
    """The outputs of the serialised node, with None for those that it leaves out."""
    given, node = [value.detach() for value in inputs if value is not None], content.hex()
    if name in _SUMMING | _MOVING:
        operator = torch.ops.samebits.onnx_sum if name in _SUMMING else torch.ops.samebits.onnx_node
        found = iter(operator(given, node, opset))
        if name in ("DFT", "STFT"):
            return [_with_chirp_error(next(found), name, opset, attributes, inputs)]
    else:
        found = (value.to(single) if value.dtype == torch.float32 else value for value in _run(given, node, opset))
    return [next(found) if output else None for output in _evaluator(node, opset)[0].output]
