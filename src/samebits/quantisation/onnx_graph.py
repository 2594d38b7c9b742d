"""An ONNX graph as something to look things up in and to edit: who makes and reads each value, and its constants."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import CannotRun, optional_module
from samebits.models.onnx_graph.reading import messages
from samebits.quantisation.layers import Format, Quantiser, float8_steps, unknown_format

_FLOAT8 = {17: torch.float8_e4m3fn, 18: torch.float8_e4m3fnuz, 19: torch.float8_e5m2, 20: torch.float8_e5m2fnuz}
_LEVELS = {
    2: (0, 255),
    3: (-128, 127),
    4: (0, 65535),
    5: (-32768, 32767),
    6: (-(2**31), 2**31 - 1),
    21: (0, 15),
    22: (-8, 7),
    **{number: (torch.finfo(dtype).min, torch.finfo(dtype).max) for number, dtype in _FLOAT8.items()},
}
"""By ONNX's number for each type."""
MOVES = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Gather", "Slice", "Split")
"""Operators that work on levels as they do on floats."""
_FOLDED = ("Identity", "Cast", "Transpose", "Reshape", "Mul", "DequantizeLinear", "QuantizeLinear")
_PROTOBUF_LIMIT = 2**31 - 2**26


def onnx() -> Any:
    return optional_module("onnx", "onnx")


def attributes(node: Any) -> dict[str, Any]:
    return {item.name: onnx().helper.get_attribute_value(item) for item in node.attribute}


def inputs_of(node: Any, count: int) -> list[str]:
    """With an empty name for each that it leaves out."""
    return [*node.input, *[""] * count][:count]


def make_node(op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str = "", **settings: Any) -> Any:
    return onnx().helper.make_node(op_type, inputs, outputs, name, **settings)


@dataclass(frozen=True, eq=False)
class Constant:
    values: Tensor
    """As float32, whatever their type."""
    type: int
    step: Tensor | None = None
    """With the shape of `values`, if those are dequantised."""
    format: Format = "int8"


def _levels(number: int) -> tuple[float, float]:
    if number not in _LEVELS:
        name = onnx().TensorProto.DataType.Name(number).lower()
        raise unknown_format(name)
    return _LEVELS[number]


def spread(values: Tensor, shape: Sequence[int], axis: int, block: int = 0) -> Tensor:
    """Scales or zero points for a whole tensor, an axis or its blocks, so that they broadcast."""
    if values.numel() == 1:
        return values.reshape(())
    if block:
        return values.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
    return values.reshape([-1 if place == axis % len(shape) else 1 for place in range(len(shape))])


class OnnxGraph:
    """Its nodes are shared with the model and with other graphs, so they are replaced and never changed."""

    def __init__(self, model: Any, nodes: Iterable[Any]) -> None:
        self.model, self.nodes = model, list(nodes)
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[Any]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.readers.setdefault(name, []).append(node)
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.outputs = [port.name for port in model.graph.output]

    def made_by(self, name: str, *op_types: str) -> Any:
        return node if (node := self.maker.get(name)) is not None and node.op_type in op_types else None

    def read_by(self, name: str, *op_types: str) -> Any:
        """The only node that reads the value, if it is one of these."""
        readers = [node for node in self.readers.get(name, []) if node.op_type != "Shape"]
        return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None

    def is_constant(self, name: str) -> bool:
        if name in self.stored or self.made_by(name, "Constant"):
            return True
        node = self.made_by(name, *_FOLDED)
        return node is not None and all(map(self.is_constant, filter(None, node.input)))

    def is_dequantised(self, name: str) -> bool:
        """Whether it is a constant that the file holds as levels."""
        node = self.maker.get(name)
        if node is None or not node.input or not self.is_constant(name):
            return False
        return bool(node.op_type == "DequantizeLinear") or self.is_dequantised(node.input[0])

    def constant(self, name: str) -> Constant:
        if not self.is_constant(name):
            raise CannotRun(f"its {name} is computed where samebits expects a constant: fold the graph's constants.")
        node = self.maker.get(name)
        if node is None or node.op_type == "Constant":
            held = self.stored[name] if node is None else next(iter(attributes(node).values()))
            tensor = held if hasattr(held, "dims") else onnx().numpy_helper.from_array(np.array(held))
            values = onnx().numpy_helper.to_array(tensor).astype(np.float32)
            return Constant(torch.from_numpy(values), tensor.data_type)
        given, settings = self.constant(node.input[0]), attributes(node)
        if node.op_type == "DequantizeLinear":
            scale, zero = inputs_of(node, 3)[1:]
            return self.dequantised(given, scale, zero, settings.get("axis", 1), settings.get("block_size", 0))
        if node.op_type == "Mul":
            factor = self.constant(node.input[1]).values
            scaled = None if given.step is None else given.step * factor.abs()
            return replace(given, values=given.values * factor, step=scaled)
        if node.op_type == "QuantizeLinear":
            quantiser = self.quantiser(node, given.values.shape)
            assert quantiser.scale is not None
            levels = quantiser(given.values) / quantiser.scale + quantiser.zero
            return Constant(levels if quantiser.float8 else levels.round(), self._level_type(node), given.step)

        def moved(values: Tensor) -> Tensor:
            if node.op_type == "Reshape":
                return values.reshape(self.constant(node.input[1]).values.long().tolist())
            order = settings.get("perm", range(values.ndim)[::-1])
            return values.permute(*order) if node.op_type == "Transpose" else values

        step = None if given.step is None else moved(given.step)
        return replace(given, values=moved(given.values), step=step, type=settings.get("to", given.type))

    def dequantised(self, levels: Constant, scale: str, zero: str, axis: int, block: int = 0) -> Constant:
        lowest, highest = _levels(levels.type)
        shape, scales = levels.values.shape, self.constant(scale)
        step = spread(scales.values, shape, axis, block)
        values = (levels.values - (spread(self.constant(zero).values, shape, axis, block) if zero else 0)) * step
        if not values.any() and (step == 1).all():
            # A quantiser gives a tensor of zeros the scale 1, which says nothing on its rounding.
            step = step * torch.finfo(torch.float32).eps
        if levels.type in _FLOAT8:
            return Constant(
                values, scales.type, step.abs() * float8_steps(levels.values.to(_FLOAT8[levels.type])), "fp8"
            )
        # A weight that two layers share may be rounded once more for the second.
        step = step.abs() if levels.step is None else step.abs() + levels.step
        return Constant(values, scales.type, step.expand(shape), "int4" if highest - lowest < 16 else "int8")

    def _level_type(self, node: Any) -> int:
        zero = inputs_of(node, 3)[2]
        return self.constant(zero).type if zero else int(attributes(node).get("output_dtype") or 2)

    def quantiser(self, node: Any, shape: Sequence[int]) -> Quantiser:
        """Of a QuantizeLinear or DequantizeLinear, for a tensor with as many axes as `shape`."""
        settings, number = attributes(node), self._level_type(node)
        axis, block = settings.get("axis", 1), settings.get("block_size", 0)
        scale, zero = (
            spread(self.constant(name).values, shape, axis, block) if name else torch.zeros(())
            for name in inputs_of(node, 3)[1:]
        )
        return Quantiser(*_levels(number), scale, zero, float8=_FLOAT8.get(number))

    def origin(self, name: str) -> str:
        """The value that this one is made from by moving and rounding alone."""
        node = self.made_by(name, *MOVES, "QuantizeLinear", "DequantizeLinear")
        return name if node is None else self.origin(node.input[0])

    def rounding_of(self, restoring: Any) -> Any:
        """The QuantizeLinear whose levels a DequantizeLinear reads, through operators that only move them."""
        name = restoring.input[0]
        while (move := self.made_by(name, *MOVES)) is not None:
            name = move.input[0]
        return self.made_by(name, "QuantizeLinear")


class Edit:
    """A copy of a graph with some nodes replaced."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._replaced: dict[str, list[Any]] = {}
        self._added: list[Any] = []

    def store(self, values: Tensor, type_number: int = 1) -> str:
        name = f"samebits_constant_{len(self._added)}"
        while name in self._graph.stored:
            name += "_"
        array = values.contiguous().numpy().astype(onnx().helper.tensor_dtype_to_np_dtype(type_number), copy=False)
        self._added.append(onnx().numpy_helper.from_array(array, name))
        return name

    def has_replaced(self, node: Any) -> bool:
        return node.output[0] in self._replaced

    def replace(self, node: Any, *others: Any) -> None:
        self._replaced[node.output[0]] = list(others)

    def rewire(self, node: Any, slot: int, name: str) -> None:
        """Give another input to the node, or to the last one of those that replace it."""
        *before, changed = self._replaced.get(node.output[0], [node])
        changed = copy.deepcopy(changed)
        changed.input[slot] = name
        self.replace(node, *before, changed)

    def append(self, node: Any, following: Any) -> None:
        """Pass the output of what replaces the node through one more, whose first input gets it."""
        *before, last = self._replaced[node.output[0]]
        last = copy.deepcopy(last)
        last.output[0] = following.input[0]
        self.replace(node, *before, last, following)

    def _live(self, outputs: Iterable[str]) -> tuple[list[Any], set[str]]:
        """The nodes that these values depend on, last first, and all that those read."""
        needed, kept = set(outputs), []
        for node in reversed([new for old in self._graph.nodes for new in self._replaced.get(old.output[0], [old])]):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(name for inner in messages(node, "NodeProto") for name in inner.input)
        return kept, needed

    def needed(self) -> set[str]:
        return self._live(self._graph.outputs)[1]

    def save(self, file: Path, shown: Sequence[str] = ()) -> None:
        """Without what nothing reads any more. With `shown`, those values are its outputs."""
        source, library = self._graph.model, onnx()
        outputs = [library.ValueInfoProto(name=name) for name in shown] or source.graph.output
        kept, needed = self._live(port.name for port in outputs)
        model = library.ModelProto(ir_version=max(4, source.ir_version), opset_import=source.opset_import)
        model.graph.name = source.graph.name
        model.graph.node.extend(reversed(kept))
        model.graph.input.extend(port for port in source.graph.input if port.name not in self._graph.stored)
        model.graph.output.extend(outputs)
        tensors = [tensor for tensor in (*self._graph.stored.values(), *self._added) if tensor.name in needed]
        for tensor in tensors:
            model.graph.initializer.add().CopyFrom(tensor)
        is_large = sum(4 * int(np.prod(tensor.dims)) for tensor in tensors) > _PROTOBUF_LIMIT
        library.save(model, file, save_as_external_data=is_large, location=f"{file.name}.data")
