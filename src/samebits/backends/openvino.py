"""OpenVINO, on its own conversion of the model or on the user's file."""

import importlib.util
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from samebits import floats, trees
from samebits.backends import options as parse
from samebits.backends.conversions import OpenAxes
from samebits.backends.exported import OTHER_ROUTE, Exported, Flat, dynamic_shapes, export_onnx
from samebits.backends.graph import Graph, Outputs, Port, by_name
from samebits.backends.onnx_file import check_file
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun, brief, install_hint, optional_module

_TYPES: dict[str, torch.dtype] = {
    **floats.DTYPES,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "boolean": torch.bool,
}


def load_openvino() -> Any:
    # OpenVINO reports its own import and each conversion, unless its telemetry package fails to import.
    if "openvino" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    library = optional_module("openvino", "openvino")
    stub = importlib.import_module("openvino.tools.ovc.telemetry_stub")
    for name in ("convert_impl", "telemetry_utils"):
        vars(importlib.import_module(f"openvino.tools.ovc.{name}"))["tm"] = stub
    return library


def can_trace() -> bool:
    """Whether PyTorch has `torch.jit.trace`, by which OpenVINO converts a module. 2.16 does not."""
    return hasattr(torch.jit, "trace")


def lowered_precision(used: torch.dtype, asked: torch.dtype) -> str | None:
    if asked in floats.QUANTISED.values() or floats.epsilon(used) <= floats.epsilon(asked):
        return None
    raise_it = (
        "use another backend"
        if asked == torch.float64
        else f"raise it with openvino:dtype={floats.dtype_option(asked)}"
    )
    return (
        f"{floats.dtype_name(used)} in place of {floats.dtype_name(asked)}: {raise_it}, "
        f"or declare it with openvino:dtype={floats.dtype_option(used)}."
    )


class OpenVino(Exported):
    summary = "OpenVINO on the CPU, on its own conversion or on yours with file=model.onnx"
    accepts: ClassVar[dict[str, Parser]] = {key: each for key, each in Exported.accepts.items() if key != "device"} | {
        "via": parse.choice("export", "onnx")
    }
    settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self._library = load_openvino()
        self._core = self._library.Core()
        self._used, self._threads = dtype, options.get("threads")
        self.opens_every_axis = "via" not in options and can_trace()
        is_onnx = "file" in options and options["file"].suffix.lower() != ".xml"
        self._lowered = check_file(options, dtype) if is_onnx else None

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return None if importlib.util.find_spec("openvino") else f"it is not installed: {install_hint('openvino')}"

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        # It takes its precision as a hint, on the weights as they are.
        return "file" in options or options.get("dtype") not in floats.QUANTISED.values()

    def convert(self, flat: Flat, example: trees.Leaves, open_axes: OpenAxes) -> Graph:
        with self.converting("Converting to OpenVINO", OTHER_ROUTE), warnings.catch_warnings(action="ignore"):
            if self.options.get("via") == "onnx":
                with tempfile.TemporaryDirectory() as folder:
                    file = Path(folder, "model.onnx")
                    export_onnx(flat, example, file, dynamic_shapes=dynamic_shapes(open_axes))
                    return self._load(lambda: self._library.convert_model(file), "the export")
            tensors = tuple(example.values())
            source: Any = flat
            if self.opens_every_axis:
                shapes = [
                    [-1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
                    for tensor, axes in zip(tensors, open_axes, strict=True)
                ]
            else:
                source = torch.export.export(flat, tensors, dynamic_shapes=dynamic_shapes(open_axes))
                shapes = _input_shapes(source)
                source = source.run_decompositions() if "via" in self.options else source
            settings = {"example_input": tensors} if self.opens_every_axis else {}
            ports = [self._library.PartialShape(shape) for shape in shapes]
            return self._load(
                lambda: self._library.convert_model(source, input=ports, **settings), "the model", list(example)
            )

    def load_file(self) -> Graph:
        return self._load(lambda: self._core.read_model(self.options["file"]), str(self.options["file"]))

    def _load(self, read: Callable[[], Any], title: str, names: list[str] | None = None) -> Graph:
        try:
            return self._compile(read(), names)
        except CannotRun:
            raise
        except Exception as error:
            raise CannotRun(
                f"OpenVINO cannot load {title} ({_reason(error)}): use a release, export or backend that can."
            ) from None

    def _compile(self, model: Any, names: list[str] | None) -> Graph:
        config = dict(self.settings)
        if self.options.get("dtype") in (torch.float32, torch.bfloat16, torch.float16):
            config["INFERENCE_PRECISION_HINT"] = floats.dtype_option(self.dtype)
        if "threads" in self.options:
            config["INFERENCE_NUM_THREADS"] = self.options["threads"]
        compiled = self._core.compile_model(model, "CPU", config)
        self._used = _TYPES.get(compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(), torch.float32)
        self._threads = compiled.get_property("INFERENCE_NUM_THREADS")
        request = compiled.create_infer_request()
        # Inputs go by position, since one that is also an output takes that output's name.
        names = names or [port.get_any_name() for port in model.inputs]
        ports = [_port(name, port) for name, port in zip(names, compiled.inputs, strict=True)]

        titles = [_output_name(port) for port in compiled.outputs]
        for title, port in zip(titles, compiled.outputs, strict=True):
            _element_type(title, port)

        def run(feed: trees.Leaves) -> Outputs:
            request.infer([self._tensor(feed[port.name]) for port in ports])
            return by_name(titles, map(_from_openvino, request.output_tensors))

        return Graph(ports, run)

    def _tensor(self, values: torch.Tensor) -> Any:
        if values.dtype != torch.bfloat16:
            return values.numpy(force=True)
        patterns = floats.bits(values.contiguous()).numpy(force=True)
        return self._library.Tensor(patterns, list(values.shape), self._library.Type.bf16)

    def evidence(self) -> Evidence:
        return Evidence(
            f"openvino {self._library.get_version().partition('-')[0]}",
            floats.dtype_name(self._used),
            self._threads,
            self.work,
            {"capabilities": " ".join(self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))},
            lowered=self._lowered or lowered_precision(self._used, self.dtype),
            notes=self.notes,
        )


def _input_shapes(program: torch.export.ExportedProgram) -> list[list[int]]:
    """With -1 for each axis that the export left open. Unless it is told, OpenVINO opens the fixed ones too."""
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    return [[int(str(size)) if str(size).isdecimal() else -1 for size in node.meta["val"].shape] for node in nodes]


def _reason(error: Exception) -> str:
    """The lines of OpenVINO's error that name operators, since its first lines name only its own source files."""
    if summary := re.findall(r"^-- ((?:No conversion rule|Conversion is failed).*)", str(error), re.MULTILINE):
        return "; ".join(summary)
    return brief(type(error)(re.sub(r"(?m)^(Exception from|Check '.*' failed at) \S+$", "", str(error))))


def _output_name(port: Any) -> str:
    """A tensor may have several names, of which those from a trace are numbers."""
    return str(min(port.get_names(), key=lambda name: (not name.isidentifier(), name), default="output"))


def _element_type(name: str, port: Any) -> torch.dtype:
    if (kind := port.get_element_type().get_type_name()) not in _TYPES:
        raise CannotRun(f"{name} holds {kind}, which cannot be compared: export a model that has numbers there.")
    return _TYPES[kind]


def _port(name: str, port: Any) -> Port:
    shape = port.get_partial_shape()
    sizes = tuple(size.get_length() if size.is_static else None for size in shape) if shape.rank.is_static else None
    return Port(name, sizes, _element_type(name, port))


def _from_openvino(result: Any) -> torch.Tensor:
    values = torch.from_numpy(np.array(result.data))
    return values.view(torch.bfloat16) if result.element_type.get_type_name() == "bf16" else values
