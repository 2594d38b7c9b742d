"""Many of ONNX's operators are defined by the standard as a graph of simpler ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samebits.errors import optional_module
from samebits.models.onnx_graph.reading import DTYPES

_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
Kind = tuple[torch.dtype, tuple[int, ...]] | None
"""An input's dtype and shape, or None if it is absent."""


def defining_model(content: bytes, opsets: Mapping[str, int], inputs: Sequence[Kind]) -> Any:
    """A model whose graph reads the serialised node's inputs and gives its outputs. None if the standard has none."""
    onnx = optional_module("onnx", "onnx")
    node = onnx.NodeProto.FromString(content)
    domain = "" if node.domain == "ai.onnx" else node.domain
    opset = opsets.get(domain, 1)
    if not onnx.defs.has(node.op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    given = {attribute.name for attribute in node.attribute}
    if not given <= schema.attributes.keys():
        return None
    defaults = (attribute.default_value for name, attribute in schema.attributes.items() if name not in given)
    node.attribute.extend(default for default in defaults if default.name)
    del node.input[len(inputs) :]
    if versions := schema.context_dependent_function_opset_versions:
        types = [
            onnx.helper.make_tensor_type_proto(_NUMBERS[kind[0]], kind[1]) if kind else onnx.TypeProto()
            for kind in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    else:
        versions = schema.function_opset_versions
        body = versions and schema.get_function_with_opset_version(min(versions))
    if not body:
        return None
    function = onnx.FunctionProto.FromString(body)
    function.domain = node.domain = "definition"
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], node.op_type, [], outputs)
    model = onnx.helper.make_model(graph, opset_imports=function.opset_import, functions=[function])
    return optional_module("onnx.inliner", "onnx").inline_local_functions(model)
