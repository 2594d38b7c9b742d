"""An ONNX model as an `nn.Module` whose parameters are the file's weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from samebits.errors import UsageError, optional_module
from samebits.floats import distance, dtype_name
from samebits.inputs.call import repeated_rows
from samebits.inputs.sample import InputSpec
from samebits.models.model import Model
from samebits.models.onnx_graph.narrow import NARROW
from samebits.models.onnx_graph.program import Frame, Program, Scope
from samebits.models.onnx_graph.reading import (
    DTYPES,
    TEXT,
    from_array,
    is_quantised,
    load_sidecars,
    opsets_of,
    read_model,
    read_tensor,
)


@dataclass(frozen=True)
class _Input:
    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...]

    @classmethod
    def of(cls, port: Any) -> "_Input":
        kind = port.type.tensor_type
        if kind.elem_type not in DTYPES:
            raise UsageError(f"The ONNX input {port.name} is not a tensor of numbers: export a model that takes those.")
        return cls(
            port.name,
            DTYPES[kind.elem_type],
            tuple(each.dim_value if each.dim_value > 0 else None for each in kind.shape.dim),
        )


class Outline(nn.Module):
    """The file's inputs and outputs, without its weights: all that a runtime which loads the file itself needs."""

    def __init__(self, inputs: Sequence[_Input], outputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs, self.outputs, self.training = inputs, outputs, False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        names = [each.name for each in self.inputs]
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or not all(isinstance(given.get(name), Tensor) for name in names):
            got = ", ".join([*(f"argument {place}" for place in range(len(args))), *kwargs])
            raise UsageError(
                f"The ONNX model takes {', '.join(names)}, not {got}: give one tensor for each, by name or in order."
            )
        for port in self.inputs:
            values = given[port.name]
            if values.is_floating_point() != port.dtype.is_floating_point:
                raise UsageError(
                    f"The ONNX input {port.name} takes {dtype_name(port.dtype)}, not {dtype_name(values.dtype)}: "
                    "convert the inputs."
                )
        return [given[name] for name in names]

    def structure(self, results: Sequence[Tensor]) -> Any:
        return results[0] if len(results) == 1 else dict(zip(self.outputs, results, strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.bind(args, kwargs)
        return self.structure([torch.empty(0)] * len(self.outputs))


class OnnxModule(nn.Module):
    single: Tensor

    def __init__(self, model: Any, file: Path | None = None) -> None:
        super().__init__()
        self.file, self.quantised, self.training = file, is_quantised(model), False
        self.weights, self._unreadable = nn.ParameterDict(), list[str]()
        # It follows a cast of the module, and then tells the graph's own casts what float32 has become.
        self.register_buffer("single", torch.zeros(1), persistent=False)
        self._program = Program(model.graph, opsets_of(model), self._keep)
        ports = [_Input.of(each) for each in model.graph.input if each.name in self._program.inputs]
        self.outline = Outline(ports, self._program.outputs)

    def _keep(self, name: str, tensor: Any) -> str:
        if tensor.data_type in DTYPES or tensor.data_type in NARROW:
            values = read_tensor(tensor)
        else:
            self._unreadable += [name] * (tensor.data_type != TEXT)
            values = from_array(np.frombuffer(tensor.SerializeToString(), np.uint8))
        key = f"{len(self.weights)}:{name.replace('.', '_')}"
        self.weights[key] = nn.Parameter(values, requires_grad=False)
        return key

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._unreadable:
            raise NotImplementedError(f"{self._unreadable[0]} has a type that PyTorch does not compute with")
        ports, frame = self.outline.inputs, Frame(dict(self.weights.items()), self.single.dtype)
        given = zip(self.outline.bind(args, kwargs), ports, strict=True)
        inputs = [each.to(frame.single if port.dtype == torch.float32 else port.dtype) for each, port in given]
        fixed, have = {port.shape[0] for port in ports if port.shape}, {len(each) for each in inputs if each.ndim}
        if len(fixed) != 1 or len(have) != 1 or fixed in (have, {None}):
            return self.outline.structure(self._run(inputs, frame))
        built, rows = fixed.pop() or 1, have.pop()
        if rows < built and rows not in self._program.shrinks:
            # In another thread, since the float64 run that may be watching this one is many times slower.
            with ThreadPoolExecutor(1) as plain:
                self._program.shrinks[rows] = plain.submit(self._shrinks, inputs, frame, built, rows).result()
        if self._program.shrinks.get(rows):
            return self.outline.structure(self._run(inputs, replace(frame, shrink=(built, rows))))
        return self.outline.structure(self._padded(inputs, frame, built, rows))

    def _run(self, inputs: list[Tensor], frame: Frame) -> list[Any]:
        return [_as_output(value) for value in self._program.run(inputs, Scope(), frame)]

    def _padded(self, inputs: list[Tensor], frame: Frame, built: int, rows: int) -> list[Tensor]:
        """A graph with a fixed batch size gets that many samples at a time, as it does from the runtimes."""
        chunks = repeated_rows(rows, built)
        parts = [self._run([each[at] if each.ndim else each for each in inputs], frame) for at in chunks]
        return [torch.cat(each)[:rows] for each in zip(*parts, strict=True)]

    @torch.no_grad()
    def _shrinks(self, inputs: list[Tensor], frame: Frame, built: int, rows: int) -> bool:
        """The reference often wants one sample, and padding that to a whole batch would multiply its cost."""
        try:
            shrunk = self._run(inputs, replace(frame, shrink=(built, rows)))
            # Once single samples are known to be right, they are the cheaper thing to check against.
            size = 1 if self._program.shrinks.get(1) else built
            expected = self._padded(inputs, replace(frame, shrink=(built, size)), size, rows)
            for one, other in zip(shrunk, expected, strict=True):
                scale = other.double().abs()
                if one.shape != other.shape or not (distance(one, other) <= 1e-4 * (scale + scale.median())).all():
                    return False
        except Exception:
            return False
        return True


def _as_output(value: Any) -> Any:
    """A sequence as a list, and text as a runtime's text is compared."""
    if isinstance(value, tuple):
        return [_as_output(item) for item in value]
    return from_array(value) if isinstance(value, np.ndarray) else value


def load_onnx(spec: str) -> Model:
    if not (path := Path(spec)).is_file():
        raise UsageError(f"The file {spec} does not exist: check the path.")
    model = read_model(path)
    # Inlining serialises the model, which it cannot do with more than 2 GiB of weights inside.
    model = optional_module("onnx.inliner", "onnx").inline_local_functions(model) if model.functions else model
    load_sidecars(model, path.parent)
    module = OnnxModule(model, path)
    ports = module.outline.inputs
    takes_bytes = any(port.dtype in (torch.uint8, torch.uint16) for port in ports)
    return Model(module, spec, spec, needs=_needs(ports), scales_pixels=not takes_bytes)


def _needs(ports: Sequence[_Input]) -> InputSpec:
    shape = ports[0].shape if len(ports) == 1 else ()
    if len(shape) == 4 and shape[1] in (1, 3):
        return InputSpec(shape[1])
    if len(shape) != 4 or shape[3] not in (1, 3):
        return InputSpec()

    def channels_last(image: Image) -> Tensor:
        return torch.from_numpy(np.atleast_3d(np.array(image.convert("L" if shape[3] == 1 else "RGB"))))

    return InputSpec(None, channels_last)
