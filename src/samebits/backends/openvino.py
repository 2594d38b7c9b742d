"""OpenVINO, on its own conversion of the model or on the user's file."""

import importlib.util
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from samebits import floats, trees
from samebits.backends import options as parse
from samebits.backends.exported import Exported, Graph, Port, by_name, export_onnx, input_names
from samebits.backends.onnx_file import check_file
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.errors import UsageError, brief, install_hint, optional_module
from samebits.inputs.call import Call

_TYPES = {
    **floats.DTYPES,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "u8": torch.uint8,
    "boolean": torch.bool,
}


def _library() -> Any:
    # OpenVINO reports its own import and each conversion, unless its telemetry package fails to import.
    if "openvino" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    library = optional_module("openvino", "openvino")
    stub = importlib.import_module("openvino.tools.ovc.telemetry_stub")
    for name in ("convert_impl", "telemetry_utils"):
        vars(importlib.import_module(f"openvino.tools.ovc.{name}"))["tm"] = stub
    return library


def lowered_precision(used: torch.dtype, asked: torch.dtype) -> str | None:
    if asked == torch.int8 or floats.epsilon(used) <= floats.epsilon(asked):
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

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self._library = _library()
        self._core = self._library.Core()
        self._used, self._threads = dtype, options.get("threads")
        is_onnx = "file" in options and options["file"].suffix.lower() != ".xml"
        self._lowered = check_file(options, dtype) if is_onnx else None

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return None if importlib.util.find_spec("openvino") else f"it is not installed: {install_hint('openvino')}"

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        # It takes its precision as a hint, on the weights as they are.
        return "file" in options or options.get("dtype") != torch.int8

    def convert(self, call: Call) -> Graph:
        flat, example = self.flat(call)
        with self.converting("Converting to OpenVINO"), warnings.catch_warnings(action="ignore"):
            if self.options.get("via") == "onnx":
                with tempfile.TemporaryDirectory() as folder:
                    export_onnx(flat, example, file := Path(folder, "model.onnx"), input_names=input_names(call))
                    return self._compile(self._library.convert_model(file))
            shapes = [each.shape for each in example]
            if self.options.get("via") == "export":
                model = self._library.convert_model(
                    torch.export.export(flat, example).run_decompositions(), input=shapes
                )
            else:
                model = self._library.convert_model(flat, example_input=example, input=shapes)
            return self._compile(model, input_names(call))

    def load_file(self) -> Graph:
        try:
            return self._compile(self._core.read_model(self.options["file"]))
        except RuntimeError as error:
            raise UsageError(
                f"OpenVINO cannot load {self.options['file']} ({brief(error)}): export it again."
            ) from None

    def _compile(self, model: Any, names: list[str] | None = None) -> Graph:
        config = {}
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

        def run(feed: trees.Leaves) -> trees.Leaves:
            request.infer([self._tensor(feed[port.name]) for port in ports])
            titles = (min(port.get_names(), default="output") for port in compiled.outputs)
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
        )


def _port(name: str, port: Any) -> Port:
    shape = port.get_partial_shape()
    sizes = tuple(size.get_length() if size.is_static else None for size in shape) if shape.rank.is_static else None
    return Port(name, sizes, _TYPES[port.get_element_type().get_type_name()])


def _from_openvino(result: Any) -> torch.Tensor:
    values = torch.from_numpy(np.array(result.data))
    return values.view(torch.bfloat16) if result.element_type.get_type_name() == "bf16" else values
