"""Run an ONNX graph node by node."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import optional_module
from samebits.models.onnx_graph import (  # noqa: F401 (they fill the table)
    arithmetic,
    classical,
    control,
    forests,
    fused,
    fused_quantised,
    layers,
    leeway,
    movement,
    quantising,
    recurrent,
    sampling,
    windows,
)
from samebits.models.onnx_graph.evaluator import evaluate, is_trusted
from samebits.models.onnx_graph.functions import defining_model
from samebits.models.onnx_graph.narrow import NARROW, follow
from samebits.models.onnx_graph.reading import DTYPES, opsets_of, read_tensor
from samebits.models.onnx_graph.shapes import SHAPE_INPUTS, SMALL, is_exact
from samebits.models.onnx_graph.table import EXTRAS, OPERATORS, Unusual
from samebits.torch_private import without_operator_modes

Keep = Callable[[str, Any], str]
"""Stores a TensorProto among the module's weights, and returns its name there."""
_ML = "ai.onnx.ml"
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class Frame:
    """What all of one run's nodes share."""

    weights: Mapping[str, Tensor]
    single: torch.dtype
    shrink: tuple[int, int] | None = None
    """The batch size that is built into the graph, and a smaller one to run it at."""


_AS_WRITTEN = Frame({}, torch.float32)


@dataclass(frozen=True)
class Scope:
    """The values that a graph's nodes can read, by name."""

    values: dict[str, Any] = field(default_factory=dict)
    as_written: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """For the values that may be shape arithmetic in floats: computes each one in the file's own precision."""


class _Constant:
    """A tensor of the file. Small ones and text are also held here, where no cast of the module reaches them."""

    def __init__(self, name: str, tensor: Any, keep: Keep | None) -> None:
        self._key = keep(name, tensor) if keep else ""
        small = tensor.data_type in DTYPES and math.prod(tensor.dims) <= SMALL
        self.literal: Any = read_tensor(tensor) if small or not keep or tensor.data_type == tensor.STRING else None

    def read(self, frame: Frame) -> Any:
        if isinstance(self.literal, np.ndarray):
            return self.literal
        if self._key in frame.weights:
            return frame.weights[self._key]
        return self.literal.to(frame.single) if self.literal.dtype == torch.float32 else self.literal


def _shrunk(op_type: str, inputs: list[Any], built: int, rows: int) -> list[Any]:
    """A guess at where the batch size was built in. The module checks the result before it relies on it."""
    if rows == built:
        return inputs
    if op_type == "Concat":
        return [part[:rows] if part.ndim > 1 and len(part) == built else part for part in inputs]
    if op_type not in ("Reshape", "Expand") or len(inputs) != 2 or not (shape := inputs[1].tolist()):
        return inputs
    if shape[0] % built or (op_type == "Reshape" and math.prod(shape) == inputs[0].numel()):
        return inputs
    return [inputs[0], [shape[0] // built * rows, *shape[1:]]]


@dataclass(frozen=True)
class _Known:
    """What is known of a graph's values before it runs, by name."""

    narrow: dict[str, int] = field(default_factory=dict)
    """ONNX's number for the type of those that are held in a wider one."""
    constants: set[str] = field(default_factory=set)
    dequantised: dict[str, int] = field(default_factory=dict)
    """Those that come from a DequantizeLinear, with its block size."""


class _Node:
    def __init__(self, node: Any, opsets: Mapping[str, int], keep: Keep | None, known: _Known) -> None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        self._name = f"{domain}.{node.op_type}".removeprefix(".")
        self._opsets, self._opset = opsets, opsets.get(domain, 1)
        self._inputs, self._outputs = list(node.input), list(node.output)
        for names in (self._inputs, self._outputs):
            while names and not names[-1]:
                names.pop()
        self._attributes = {item.name: _attribute(item, node, opsets, keep, known) for item in node.attribute}
        self._takes_types = follow(node, known.narrow)
        if node.op_type == "QuantizeLinear" and node.output[0] in known.narrow:
            self._attributes["output_dtype"] = known.narrow[node.output[0]]
        if node.op_type == "GatherBlockQuantized":
            self._attributes["narrow"] = node.input[0] in known.narrow
        inner = [graph.reads for graph in self._attributes.values() if isinstance(graph, Program)]
        self.reads: set[str] = set(self._inputs).union(*inner)
        self._constant = self.reads - {""} <= known.constants
        known.constants.update(self._outputs if self._constant else ())
        self._weight_block = self._follow_dequantised(node.op_type, known)
        self._inexact = any(part in node.op_type for part in leeway.INEXACT)
        large = any(isinstance(item, _Constant) and item.literal is None for item in self._attributes.values())
        self._may_size = not (inner or large or domain or self._name in ("Shape", "Size"))
        # These have no other form to fall back on, and may be large.
        self._content = b"" if domain == _ML or self._name in ("Constant", "If", "Loop") else node.SerializeToString()
        self._cache: dict[Any, Any] = {}
        self._extras: set[str] | None = None
        if self._name in OPERATORS:
            signature = inspect.signature(OPERATORS[self._name])
            extras = EXTRAS & signature.parameters.keys()
            with contextlib.suppress(TypeError):
                signature.bind(*self._inputs, **self._attributes, **dict.fromkeys(extras))
                self._extras = extras

    def _follow_dequantised(self, op_type: str, known: _Known) -> int | None:
        """The weights' block size, if this is a product of float activations and quantised weights."""
        blocks = [known.dequantised.get(name) for name in self._inputs]
        if op_type == "DequantizeLinear":
            known.dequantised[self._outputs[0]] = self._attributes.get("block_size", 0)
        elif op_type in ("Transpose", "Reshape", "Cast", "Identity") and blocks[0] is not None:
            known.dequantised[self._outputs[0]] = blocks[0]
        is_layer = op_type in ("MatMul", "Gemm") and blocks[0] is None and self._inputs[1] in known.constants
        return blocks[1] if is_layer else None

    def run(self, scope: Scope, frame: Frame) -> None:
        """Add its outputs to the scope."""
        inputs: list[Any] = [scope.values[name] if name else None for name in self._inputs]
        for place in range(len(inputs))[SHAPE_INPUTS.get(self._name, slice(0))]:
            if source := scope.as_written.get(self._inputs[place]):
                with without_operator_modes():
                    inputs[place] = source()
        compute = self._compute_with_leeway if leeway.current() else self._compute
        results = compute(_shrunk(self._name, inputs, *frame.shrink) if frame.shrink else inputs, scope, frame)
        scope.values.update(zip(self._outputs, results, strict=False))
        if self._may_size:
            self._offer_as_written(inputs, results, scope)

    def _offer_as_written(self, inputs: list[Any], results: list[Any], scope: Scope) -> None:
        """Let a later node compute these outputs again, if they follow from small constants and integers alone."""
        sources = [scope.as_written.get(name) for name in self._inputs]
        if not all(source or is_exact(value) for source, value in zip(sources, inputs, strict=True)):
            return
        if not any(sources) and all(map(is_exact, results)):
            return
        exact = [None if source else value for source, value in zip(sources, inputs, strict=True)]

        @cache
        def again() -> list[Any]:
            given = [source() if source else value for source, value in zip(sources, exact, strict=True)]
            return self._compute(given, Scope(), _AS_WRITTEN)

        for place, name in enumerate(self._outputs):
            if name:
                scope.as_written[name] = partial(lambda place: again()[place], place)

    def _compute_with_leeway(self, inputs: list[Any], scope: Scope, frame: Frame) -> list[Any]:
        if self._constant:
            with leeway.granted(None):
                return self._compute(inputs, scope, frame)
        if self._weight_block is not None:
            inputs = [leeway.with_int8_error(inputs[0], self._weight_block), *inputs[1:]]
        first, *others = self._compute(inputs, scope, frame)
        return [leeway.with_float_error(first) if self._inexact and isinstance(first, Tensor) else first, *others]

    def _compute(self, inputs: list[Any], scope: Scope, frame: Frame) -> list[Any]:
        """In PyTorch, or else by the graph that the standard defines the operator as, or else by its evaluator."""
        if not self._takes_types:
            raise NotImplementedError(f"samebits has no reference for {self._name} on 4-bit types or 8-bit floats")
        attributes = {key: _bound(value, scope, frame) for key, value in self._attributes.items()}
        trusted = partial(is_trusted, self._name, self._opset, attributes, inputs)
        # PyTorch can move these types, but hardly computes with them.
        unsigned = any(isinstance(value, Tensor) and value.dtype in _WIDE_UNSIGNED for value in inputs)
        settings = ""
        if self._extras is not None and not (unsigned and trusted()):
            extras = {"opset": self._opset, "outputs": len(self._outputs), "single": frame.single, "cache": self._cache}
            try:
                found = OPERATORS[self._name](*inputs, **attributes, **{key: extras[key] for key in self._extras})
                return found if isinstance(found, list) else [found]
            except Unusual as unusual:
                settings = str(unusual)
        if trusted():
            return evaluate(self._name, self._content, self._opset, attributes, inputs, frame.single)
        if not settings and (definition := self._definition(inputs)):
            given = Scope(scope.values | dict(zip(self._inputs, inputs, strict=True)), scope.as_written)
            results = iter(definition.run([], given, frame))
            return [next(results) if name else None for name in self._outputs]
        if "." in self._name and not self._name.startswith("ai.onnx.") and self._name not in OPERATORS:
            raise NotImplementedError(f"{self._name} is no standard ONNX operator")
        settings = settings or ("these settings" if self._name in OPERATORS else "")
        raise NotImplementedError(
            f"samebits has no reference for ONNX's {self._name}{' with ' * bool(settings)}{settings} "
            f"in opset {self._opset}"
        )

    def _definition(self, inputs: list[Any]) -> "Program | None":
        kinds = tuple((value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else None for value in inputs)
        if kinds not in self._cache:
            model = defining_model(self._content, self._opsets, kinds) if self._content else None
            with without_operator_modes():
                self._cache[kinds] = model and Program(model.graph, opsets_of(model), None)
        definition: Program | None = self._cache[kinds]
        return definition


def _attribute(attribute: Any, node: Any, opsets: Mapping[str, int], keep: Keep | None, known: _Known) -> Any:
    value = optional_module("onnx.helper", "onnx").get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        constant = _Constant(node.output[0], value, keep)
        return np.asarray(read_tensor(value)) if node.domain == _ML else constant
    if attribute.type == attribute.GRAPH:
        return Program(value, opsets, keep, known)
    if attribute.type == attribute.STRINGS:
        value = [text.decode(errors="replace") for text in value]
    if node.domain == _ML and isinstance(value, list):
        return np.array(value, {attribute.FLOATS: np.float32, attribute.INTS: np.int64}.get(attribute.type, object))
    return value.decode(errors="replace") if attribute.type == attribute.STRING else value


def _bound(attribute: Any, scope: Scope, frame: Frame) -> Any:
    if isinstance(attribute, Program):
        return partial(attribute.run, outer=scope, frame=frame)
    return attribute.read(frame) if isinstance(attribute, _Constant) else attribute


class Program:
    def __init__(self, graph: Any, opsets: Mapping[str, int], keep: Keep | None, outer: _Known | None = None) -> None:
        """Without `keep`, it holds its own constants."""
        known = copy.deepcopy(outer) if outer else _Known()
        known.constants.update(tensor.name for tensor in graph.initializer)
        known.narrow.update({item.name: item.data_type for item in graph.initializer if item.data_type in NARROW})
        self._constants = {tensor.name: _Constant(tensor.name, tensor, keep) for tensor in graph.initializer}
        self.inputs = [port.name for port in graph.input if port.name not in self._constants]
        self.outputs = [port.name for port in graph.output]
        self._nodes = [_Node(node, opsets, keep, known) for node in graph.node]
        self._last_reader = {name: node for node in self._nodes for name in node.reads}
        self.reads: set[str] = {*self._last_reader, *self.outputs}
        self.shrinks: dict[int, bool] = {}
        """Whether it has been seen to give the same outputs at each smaller batch size."""

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def run(self, inputs: list[Any], outer: Scope, frame: Frame) -> list[Any]:
        scope = Scope(dict(outer.values), dict(outer.as_written))
        given = dict(zip(self.inputs, inputs, strict=True))
        scope.values.update({name: constant.read(frame) for name, constant in self._constants.items()} | given)
        literals = {name: constant.literal for name, constant in self._constants.items()}
        # An input can be a size or a scale too, but a matrix is data.
        vectors = {name: value if getattr(value, "ndim", 2) < 2 else None for name, value in given.items()}
        for name, value in (literals | vectors).items():
            scope.as_written.pop(name, None)
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel() <= SMALL:
                scope.as_written[name] = partial(lambda value: value, value)
        for node in self._nodes:
            node.run(scope, frame)
            for name in node.reads:
                if self._last_reader[name] is node and name not in self.outputs:
                    scope.values.pop(name, None)
        return [scope.values[name] for name in self.outputs]
