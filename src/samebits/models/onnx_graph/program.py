"""Run an ONNX graph node by node."""

import contextlib
import inspect
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits.errors import optional_module
from samebits.models.onnx_graph import arithmetic, layers, movement, recurrent, windows  # noqa: F401 (they fill the table)
from samebits.models.onnx_graph.evaluator import evaluate
from samebits.models.onnx_graph.table import OPERATORS, Unusual

Keep = Callable[[str, Any], str]
"""Stores a TensorProto among the module's weights, and returns its name there."""
_STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class _Weight:
    name: str


@dataclass(frozen=True)
class Frame:
    """What all of one run's nodes share."""

    weights: Mapping[str, Tensor]
    single: torch.dtype
    shrink: tuple[int, int] | None = None
    """The batch size that is built into the graph, and a smaller one to run it at."""


def _shrunk(op_type: str, inputs: list[Any], built: int, rows: int) -> list[Any]:
    """A guess at where the batch size was built in. The module checks the result before it relies on it."""
    if rows == built:
        return inputs
    if op_type == "Concat":
        return [each[:rows] if each.ndim > 1 and len(each) == built else each for each in inputs]
    if op_type not in ("Reshape", "Expand") or len(inputs) != 2 or not (shape := inputs[1].tolist()):
        return inputs
    if shape[0] % built or (op_type == "Reshape" and math.prod(shape) == inputs[0].numel()):
        return inputs
    return [inputs[0], [shape[0] // built * rows, *shape[1:]]]


class _Node:
    def __init__(self, node: Any, opset: int, keep: Keep) -> None:
        self.op_type, self._domain, self._opset = str(node.op_type), str(node.domain), opset
        self._inputs, self.outputs = list(node.input), list(node.output)
        while self._inputs and not self._inputs[-1]:
            self._inputs.pop()
        self._attributes = {each.name: _attribute(each, self.outputs[0], opset, keep) for each in node.attribute}
        inner = (each.reads for each in self._attributes.values() if isinstance(each, Program))
        self.reads: set[str] = set(self._inputs).union(*inner)
        self._content = "" if self.op_type in ("Constant", "If", "Loop") else node.SerializeToString().hex()
        self._extras: set[str] | None = None
        if self._domain in _STANDARD and self.op_type in OPERATORS:
            signature = inspect.signature(OPERATORS[self.op_type])
            extras = {"opset", "outputs", "single"} & signature.parameters.keys()
            with contextlib.suppress(TypeError):
                signature.bind(*self._inputs, **self._attributes, **dict.fromkeys(extras))
                self._extras = extras

    def run(self, values: Mapping[str, Tensor], frame: Frame) -> dict[str, Tensor]:
        inputs: list[Any] = [values[name] if name else None for name in self._inputs]
        inputs = _shrunk(self.op_type, inputs, *frame.shrink) if frame.shrink else inputs
        attributes: dict[str, Any] = {
            key: frame.weights[each.name] if isinstance(each, _Weight) else each
            for key, each in self._attributes.items()
        }
        if self._domain not in (*_STANDARD, "ai.onnx.ml"):
            raise NotImplementedError(f"{self._domain}'s {self.op_type} is no standard ONNX operator")
        if self.op_type == "Constant":
            ((kind, value),) = attributes.items()
            results = [
                value if kind == "value" else torch.tensor(value, dtype=frame.single if "float" in kind else None)
            ]
        elif self.op_type == "If":
            results = attributes["then_branch" if inputs[0] else "else_branch"].run([], values, frame)
        elif self.op_type == "Loop":
            results = _loop(attributes["body"], [*inputs, None][: max(2, len(inputs))], values, frame)
        elif (results := self._in_pytorch(inputs, attributes, frame)) is None:
            results = evaluate(self.op_type, self._content, self._opset, [each for each in inputs if each is not None])
            return dict(zip(filter(None, self.outputs), results, strict=True))
        return dict(zip(self.outputs, results, strict=False))

    def _in_pytorch(self, inputs: list[Any], attributes: dict[str, Any], frame: Frame) -> Any:
        if self._extras is None:
            return None
        wanted = max(place for place, name in enumerate(self.outputs, 1) if name)
        extras = {"opset": self._opset, "outputs": wanted, "single": frame.single}
        try:
            found = OPERATORS[self.op_type](*inputs, **attributes, **{key: extras[key] for key in self._extras})
        except Unusual:
            return None
        return [found] if isinstance(found, Tensor) else found


def _attribute(attribute: Any, name: str, opset: int, keep: Keep) -> Any:
    value = optional_module("onnx.helper", "onnx").get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        return _Weight(keep(name, value))
    if attribute.type == attribute.GRAPH:
        return Program(value, opset, keep)
    if attribute.type == attribute.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if attribute.type == attribute.STRING else value


def _loop(body: "Program", inputs: list[Any], outer: Mapping[str, Tensor], frame: Frame) -> list[Tensor]:
    trips, condition, *state = inputs
    going, gathered = torch.tensor(True) if condition is None else condition, []
    for trip in itertools.count() if trips is None else range(int(trips)):
        if condition is not None and not going:
            break
        going, *results = body.run([torch.tensor(trip), going, *state], outer, frame)
        state = results[: len(state)]
        gathered.append(results[len(state) :])
    return [*state, *(torch.stack(each) for each in zip(*gathered, strict=True))]


class Program:
    def __init__(self, graph: Any, opset: int, keep: Keep) -> None:
        self._weights = {each.name: keep(each.name, each) for each in graph.initializer}
        self.inputs = [each.name for each in graph.input if each.name not in self._weights]
        self.outputs = [each.name for each in graph.output]
        self._nodes = [_Node(node, opset, keep) for node in graph.node]
        self._last_reader = {name: node for node in self._nodes for name in node.reads}
        self.reads: set[str] = {*self._last_reader, *self.outputs}
        self.shrinks: dict[int, bool] = {}
        """Whether it has been seen to give the same outputs at each smaller batch size."""

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def run(self, inputs: list[Tensor], outer: Mapping[str, Tensor], frame: Frame) -> list[Tensor]:
        own = {name: frame.weights[key] for name, key in self._weights.items()}
        own |= dict(zip(self.inputs, inputs, strict=True))
        values = ChainMap(own, dict(outer))
        for node in self._nodes:
            own |= node.run(values, frame)
            for name in node.reads:
                if self._last_reader[name] is node and name not in self.outputs:
                    own.pop(name, None)
        return [values[name] for name in self.outputs]
