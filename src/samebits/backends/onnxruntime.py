"""ONNX Runtime, on a graph from `torch.onnx.export` or on the user's own file."""

import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from samebits import trees
from samebits.backends import options as parse
from samebits.backends.conversions import OpenAxes
from samebits.backends.exported import OTHER_ROUTE, Exported, Flat, dynamic_shapes, export_onnx
from samebits.backends.graph import Graph, Outputs, Port, by_name
from samebits.backends.onnx_file import check_file
from samebits.backends.onnx_optimisers import check_optimisers
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun, UsageError, brief, install_hint, optional_module
from samebits.models.onnx_graph.reading import from_array

LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_TYPES = {"float": "float32", "double": "float64"}


def _runtime() -> Any:
    # Official builds upload usage events unless this is set before they start.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = optional_module("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    return runtime


class OnnxRuntime(Exported):
    summary = "ONNX Runtime, on samebits' export or on yours with file=model.onnx"
    accepts: ClassVar[dict[str, Parser]] = Exported.accepts | {
        "opt": parse.choice(*LEVELS),
        "without": lambda text: tuple(text.split("+")),
        "optimize": parse.switch,
        "exporter": parse.choice("dynamo", "torchscript"),
        "provider": str,
        "tf32": parse.switch,
    }

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self._runtime = _runtime()
        self._device = options.get("device", torch.device("cpu"))
        name = options.get("provider", self._device.type.upper()).removesuffix("ExecutionProvider")
        known = {each.lower(): each for each in self._runtime.get_all_providers()}
        self._provider = known.get(f"{name}ExecutionProvider".lower(), name)
        if options.get("tf32") and not self._provider.startswith("CUDA"):
            # Declaring it widens what counts as rounding.
            raise UsageError("TF32 exists only on the CUDA provider: add device=cuda, or drop tf32=.")
        check_optimisers(options.get("without", ()))
        self._lowered = check_file(options, dtype) if "file" in options else None

    @classmethod
    def missing(cls, options: Options) -> str | None:
        needed = ("onnxruntime", "onnx") if "file" in options else ("onnxruntime", "onnx", "onnxscript")
        absent = [name for name in needed if importlib.util.find_spec(name) is None]
        return f"{absent[0]} is not installed: {install_hint('onnx')}" if absent else None

    def convert(self, flat: Flat, example: trees.Leaves, open_axes: OpenAxes) -> Graph:
        if self.options.get("exporter") == "torchscript":
            named_axes = {name: list(axes) for name, axes in zip(example, open_axes, strict=True) if axes}
            options: dict[str, Any] = {"dynamo": False, "dynamic_axes": named_axes}
        else:
            options = {"dynamic_shapes": dynamic_shapes(open_axes), "optimize": self.options.get("optimize", True)}
        with self.converting("Exporting to ONNX", OTHER_ROUTE), tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            export_onnx(flat, example, file, **options)
            return _evaluated(file, example) if self._provider == "reference" else self._open(file, "the export")

    def load_file(self) -> Graph:
        with self.announce(f"Loading {self.options['file']}"):
            return self._open(self.options["file"], str(self.options["file"]))

    def _open(self, path: Path, title: str) -> Graph:
        session = self._session(path, title)
        for node in (*session.get_inputs(), *session.get_outputs()):
            if "bfloat16" in node.type:
                raise CannotRun("ONNX Runtime's Python interface takes no bfloat16: use dtype=f32 or dtype=f16.")
        ports = [_port(node) for node in session.get_inputs()]
        names = [node.name for node in session.get_outputs()]

        def run(feed: trees.Leaves) -> Outputs:
            outputs = session.run(None, {port.name: feed[port.name].numpy(force=True) for port in ports})
            return by_name(names, map(_from_onnx, names, outputs))

        return Graph(ports, run)

    def _session(self, path: Path, title: str) -> Any:
        available = self._runtime.get_available_providers()
        if self._provider not in available:
            raise CannotRun(f"This build has no {self._provider}: install one that has, or use one of {available}.")
        settings = self._runtime.SessionOptions()
        settings.log_severity_level = 4
        settings.intra_op_num_threads = self.options.get("threads", 0)
        # Idle threads that spin would take the cores from the other backend. It changes no bit.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        level = LEVELS[self.options.get("opt", "all")]
        settings.graph_optimization_level = getattr(self._runtime.GraphOptimizationLevel, level)
        on_gpu = {"device_id": self._device.index or 0, "use_tf32": int(self.options.get("tf32", True))}
        provider = (self._provider, on_gpu if self._provider.startswith("CUDA") else {})
        try:
            session = self._runtime.InferenceSession(
                str(path), settings, providers=[provider], disabled_optimizers=self.options.get("without")
            )
        except Exception as error:
            # The operator is named last, after a path that could crowd it out.
            reason = brief(type(error)(str(error).rpartition(f"{path} failed:")[2]))
            raise CannotRun(
                f"ONNX Runtime cannot load {title} ({reason}): use a release, provider or backend that can."
            ) from None
        session.disable_fallback()
        if (used := session.get_providers()[0]) != self._provider:
            raise CannotRun(f"ONNX Runtime fell back to {used}: check the libraries that {self._provider} needs.")
        takers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if takers and self._provider not in takers:
            raise CannotRun(
                f"{self._provider} took no node, so {min(takers)} would run them all: choose another provider."
            )
        return session

    def evidence(self) -> Evidence:
        lowered = self._lowered
        if self._provider.startswith("CUDA") and self.dtype == torch.float32 and "tf32" not in self.options:
            lowered = "TF32 in place of float32: raise it with tf32=off, or declare it with tf32=on."
        details = {"provider": self._provider, "optimisation": self.options.get("opt", "all")}
        library = f"onnxruntime {self._runtime.__version__}"
        return Evidence(
            library, self.precision, self.options.get("threads"), self.work, details, None, lowered, self.notes
        )


def _evaluated(file: Path, example: trees.Leaves) -> Graph:
    """On ONNX's own evaluator, which tells a wrong graph from a wrong kernel."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(file))
    ports = [
        Port(name, tensor.shape, tensor.dtype) for name, tensor in example.items() if name in evaluator.input_names
    ]

    def run(feed: trees.Leaves) -> Outputs:
        with np.errstate(all="ignore"):
            outputs: Any = evaluator.run(None, {port.name: feed[port.name].numpy(force=True) for port in ports})
        return by_name(evaluator.output_names, (torch.from_numpy(np.array(output)) for output in outputs))

    return Graph(ports, run)


def _port(node: Any) -> Port:
    kind = node.type.removeprefix("tensor(").removesuffix(")")
    dtype = getattr(torch, _TYPES.get(kind, kind), None)
    if not isinstance(dtype, torch.dtype):
        raise CannotRun(f"The input {node.name} is a {node.type}: export a model that takes tensors of numbers.")
    shape = tuple(size if isinstance(size, int) else None for size in node.shape)
    return Port(node.name, shape or None, dtype)


def _from_onnx(name: str, output: Any) -> Any:
    """A tensor, or a list of them for a sequence. ZipMap's dictionaries become (samples, classes), in key order."""
    if isinstance(output, list):
        if output and isinstance(output[0], dict):
            return torch.tensor([[row[key] for key in sorted(row)] for row in output], dtype=torch.float32)
        return [_from_onnx(name, item) for item in output]
    try:
        return from_array(output)
    except TypeError:
        raise CannotRun(f"The output {name} holds no numbers to compare: export the model without it.") from None
