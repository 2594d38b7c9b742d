"""ONNX Runtime, on a graph from `torch.onnx.export` or on the user's own file."""

import contextlib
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
from samebits.backends.exported import Exported, Graph, Port, by_name, export_onnx, input_names
from samebits.backends.onnx_file import check_file
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun, UsageError, brief, install_hint, optional_module
from samebits.inputs.call import Call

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
        self._seen: dict[str, Call] = {}
        self._lowered = check_file(options, dtype) if "file" in options else None

    @classmethod
    def missing(cls, options: Options) -> str | None:
        needed = ("onnxruntime", "onnx") if "file" in options else ("onnxruntime", "onnx", "onnxscript")
        absent = [name for name in needed if importlib.util.find_spec(name) is None]
        return f"{absent[0]} is not installed: {install_hint('onnx')}" if absent else None

    def convert(self, call: Call) -> Graph:
        # As with torch.compile, shapes are static until a second one shows which axes vary.
        earlier = self._seen.setdefault(call.form, call)
        pairs = list(zip(earlier.tensors.values(), call.tensors.values(), strict=True))
        varying = [[axis for axis in range(new.ndim) if old.shape[axis] != new.shape[axis]] for old, new in pairs]
        # The exporter fixes every axis of length 1, so a later export starts from the larger example.
        larger = max(call, earlier, key=lambda each: sum(map(torch.numel, each.tensors.values())))
        if any(varying) and self.options.get("exporter") != "torchscript" and len(self.graphs[call.form]) < 4:
            with contextlib.suppress(CannotRun):
                graph = self._export(larger, varying)
                feed = dict(zip(input_names(call), call.tensors.values(), strict=True))
                if graph.holds_for(call) and all(port.fits(feed[port.name]) for port in graph.ports):
                    return graph
        return self._export(call, [[] for _ in pairs])

    def _export(self, call: Call, varying: list[list[int]]) -> Graph:
        flat, example = self.flat(call)
        shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying),) if any(varying) else None
        dynamo = self.options.get("exporter") != "torchscript"
        options = {"dynamic_shapes": shapes, "optimize": self.options.get("optimize", True)} if dynamo else {}
        with self.converting("Exporting to ONNX"), tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            program = export_onnx(flat, example, file, input_names=input_names(call), dynamo=dynamo, **options)
            graph = (
                _evaluated(file, dict(zip(input_names(call), example, strict=True)))
                if self._provider == "reference"
                else self._open(file)
            )
        limits = _axis_limits(program.exported_program) if dynamo else []

        def holds_for(other: Call) -> bool:
            values = list(other.tensors.values())
            return all(low <= max(2, values[place].shape[axis]) <= high for place, axis, low, high in limits)

        return Graph(graph.ports, graph.run, holds_for)

    def load_file(self) -> Graph:
        with self.announce(f"Loading {self.options['file']}"):
            try:
                return self._open(self.options["file"])
            except CannotRun:
                raise
            except Exception as error:
                raise UsageError(
                    f"ONNX Runtime cannot load {self.options['file']} ({brief(error)}): export it again."
                ) from None

    def _open(self, path: Path) -> Graph:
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
        session = self._runtime.InferenceSession(
            str(path), settings, providers=[provider], disabled_optimizers=self.options.get("without")
        )
        session.disable_fallback()
        if (used := session.get_providers()[0]) != self._provider:
            raise CannotRun(f"ONNX Runtime fell back to {used}: check the libraries that {self._provider} needs.")
        takers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if takers and self._provider not in takers:
            raise CannotRun(
                f"{self._provider} took no node, so {min(takers)} would run them all: choose another provider."
            )
        ports = [_port(each) for each in session.get_inputs()]
        if any(each.type == "tensor(bfloat16)" for each in (*session.get_inputs(), *session.get_outputs())):
            raise CannotRun("ONNX Runtime's Python interface takes no bfloat16: use dtype=f32 or dtype=f16.")
        names = [each.name for each in session.get_outputs()]

        def run(feed: trees.Leaves) -> trees.Leaves:
            outputs = session.run(None, {name: each.numpy(force=True) for name, each in feed.items()})
            return by_name(names, (torch.from_numpy(np.asarray(each)) for each in outputs))

        return Graph(ports, run)

    def evidence(self) -> Evidence:
        lowered = self._lowered
        if self._provider.startswith("CUDA") and self.dtype == torch.float32 and "tf32" not in self.options:
            lowered = "TF32 in place of float32: raise it with tf32=off, or declare it with tf32=on."
        details = {"provider": self._provider, "optimisation": self.options.get("opt", "all")}
        library = f"onnxruntime {self._runtime.__version__}"
        return Evidence(library, self.precision, self.options.get("threads"), self.work, details, None, lowered)


def _evaluated(file: Path, example: dict[str, torch.Tensor]) -> Graph:
    """On ONNX's own evaluator, which tells a wrong graph from a wrong kernel."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(file))

    def run(feed: trees.Leaves) -> trees.Leaves:
        with np.errstate(all="ignore"):
            outputs: Any = evaluator.run(None, {name: each.numpy(force=True) for name, each in feed.items()})
        return by_name(evaluator.output_names, (torch.from_numpy(np.array(each)) for each in outputs))

    return Graph(
        [Port(name, each.shape, each.dtype) for name, each in example.items() if name in evaluator.input_names], run
    )


def _port(node: Any) -> Port:
    kind = node.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in node.shape)
    return Port(node.name, shape or None, getattr(torch, _TYPES.get(kind, kind)))


def _axis_limits(program: torch.export.ExportedProgram) -> list[tuple[int, int, Any, Any]]:
    """Input, axis, lowest and highest length for which the trace holds. ONNX itself keeps no such limits."""
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    return [
        (place, axis, ranges[str(size)].lower, ranges[str(size)].upper)
        for place, node in enumerate(nodes)
        for axis, size in enumerate(node.meta["val"].shape)
        if str(size) in ranges
    ]
