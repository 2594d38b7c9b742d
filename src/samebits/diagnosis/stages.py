"""Which stage of a backend makes a fault: switch stages and passes off until the part is sound."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from samebits import floats
from samebits.backends.compiled import Inductor
from samebits.backends.cudagraphs import CudaGraphs
from samebits.backends.onnx_optimisers import optimiser_names
from samebits.backends.onnxruntime import LEVELS, OnnxRuntime
from samebits.backends.openvino import OpenVino
from samebits.backends.options import Options
from samebits.diagnosis.results import Stage
from samebits.diagnosis.trials import BackendUnderTest, Outcome, Part

T = TypeVar("T")
Trial = Callable[[Options], Outcome]


@dataclass(frozen=True)
class Remedy:
    """A fix that has yet to be tried on the whole model."""

    title: str
    lines: str
    options: Options
    edits_model: bool = False
    """Whether `lines` change `model` before it is compiled. Otherwise they spell out `options`."""


Finding = tuple[Stage, Sequence[Remedy]]

# Narrow ones first, since the first that helps is named.
_INDUCTOR: list[tuple[str, Any]] = [
    ("emulate_precision_casts", True),
    ("disabled_passes", "remove_noop_ops"),
    ("disabled_passes", "reinplace_inplaceable_ops"),
    ("joint_graph_constant_folding", False),
    ("reorder_for_locality", False),
    ("pattern_matcher", False),
    ("freezing", False),
    ("layout_optimization", False),
    ("comprehensive_padding", False),
    ("inplace_buffers", False),
    ("allow_buffer_reuse", False),
    ("split_reductions", False),
    ("loop_ordering_after_fusion", False),
    ("use_pre_grad_passes", False),
    ("use_joint_graph_passes", False),
    ("max_fusion_size", 1),
    ("cpp.simdlen", 1),
]
_BEFORE_INDUCTOR = {
    "aot_eager_decomp_partition": Stage("decomposition", "It is sound until Inductor's decompositions are applied."),
    "aot_eager": Stage("AOTAutograd", "Dynamo's graph is sound until AOTAutograd traces and functionalises it."),
    "eager": Stage("Dynamo", "The graph that Dynamo captures has the fault even on eager kernels."),
}
_EXPORT = 'torch.onnx.export(model, args, "model.onnx", {})'
_OTHER_EXPORTER = Remedy("use the TorchScript exporter", _EXPORT.format("dynamo=False"), {"exporter": "torchscript"})
_OPENVINO_ROUTES = [
    Remedy(
        "convert from a decomposed torch.export graph",
        "converted = openvino.convert_model(torch.export.export(model, args).run_decompositions())",
        {"via": "export"},
    ),
    Remedy(
        "convert by way of ONNX",
        _EXPORT.format("dynamo=True") + '\nconverted = openvino.convert_model("model.onnx")',
        {"via": "onnx"},
    ),
]


def _needed(switches: Sequence[T], helps: Callable[[Sequence[T]], bool]) -> Sequence[T] | None:
    """By bisection, one switch that helps, or else the shortest run of first ones that does."""
    if not helps(switches):
        return None
    low, high = 0, len(switches)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if helps(switches[:middle]) else (middle, high)
    return switches[low:high] if not low or helps(switches[low:high]) else switches[:high]


def _compiled(subject: BackendUnderTest, trial: Trial) -> Finding:
    earliest = None
    for compiler, stage in _BEFORE_INDUCTOR.items():
        outcome = trial({"compiler": compiler})
        if outcome.clean:
            break
        if not outcome.fault:
            return Stage("torch.compile", f"Its stages could not be told apart: {outcome.doubt}"), []
        earliest = stage
    if earliest or issubclass(subject.runner, CudaGraphs):
        return earliest or Stage("CUDA graphs", "The same graph is sound when it is not replayed."), []

    def config(switches: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        passes = ",".join(value for name, value in switches if name == "disabled_passes")
        return {
            **subject.options.get("config", {}),
            **dict(switches),
            **({"disabled_passes": passes} if passes else {}),
        }

    if (needed := _needed(_INDUCTOR, lambda switches: trial({"config": config(switches)}).clean)) is None:
        return Stage(
            "Inductor", "It is in lowering or code generation: no pass or setting that was tried removes it."
        ), []
    setting = ", ".join(f"{name}={value!r}" for name, value in needed)
    remedy = Remedy(
        f"set {setting}", f"model = torch.compile(model, options={config(needed)!r})", {"config": config(needed)}
    )
    return Stage("Inductor", f"The part is sound with {setting}.", setting), [remedy]


def _onnxruntime(subject: BackendUnderTest, trial: Trial) -> Finding:
    if trial({"opt": "off"}).clean:
        if names := _needed(optimiser_names(), lambda names: trial({"without": tuple(names)}).clean):
            setting = ", ".join(names)
            lines = f'session = onnxruntime.InferenceSession("model.onnx", disabled_optimizers={list(names)!r})'
            remedy = Remedy(f"switch off {setting}", lines, {"without": tuple(names)})
        else:
            level = next((each for each in ("extended", "basic") if trial({"opt": each}).clean), "off")
            setting = f"the optimisers above {LEVELS[level]}"
            lines = (
                "settings = onnxruntime.SessionOptions()\n"
                f"settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{LEVELS[level]}\n"
                'session = onnxruntime.InferenceSession("model.onnx", settings)'
            )
            remedy = Remedy(f"switch off {setting}", lines, {"opt": level})
        return Stage("ONNX Runtime optimiser", f"The part is sound without {setting}.", setting), [remedy]
    if trial({"opt": "off", "optimize": False}).clean:
        remedy = Remedy("export without optimising", _EXPORT.format("optimize=False"), {"optimize": False})
        return Stage("ONNX export", "The exporter's own optimiser makes it.", "optimize=False"), [remedy]
    outcome = trial({"optimize": False, "provider": "reference"})
    if outcome.clean:
        stage = Stage("ONNX Runtime kernel", "ONNX's reference evaluator gets the same graph right.")
    elif outcome.fault and outcome.fault.kind != "crash":
        stage = Stage("ONNX export", "The translated graph is wrong on ONNX's reference evaluator too, unoptimised.")
    else:
        stage = Stage(
            "ONNX export or ONNX Runtime kernel", "No optimiser makes it, and the reference evaluator failed."
        )
    return stage, [_OTHER_EXPORTER] if trial(_OTHER_EXPORTER.options).clean else []


def _openvino(subject: BackendUnderTest, trial: Trial) -> Finding:
    if route := next((each for each in _OPENVINO_ROUTES if trial(each.options).clean), None):
        return Stage("OpenVINO conversion", f"The part is sound if you {route.title}."), [route]
    return Stage("OpenVINO conversion or kernel", "It stays by way of torch.export and of ONNX."), []


def _eager(subject: BackendUnderTest, trial: Trial) -> Finding:
    if subject.served is not subject.model:
        return Stage("the served module", "It computes something else than the model's module of that name."), []
    if trial({"fastpath": False}).clean:
        remedy = Remedy(
            "switch off the fast path", "torch.backends.mha.set_fastpath_enabled(False)", {"fastpath": False}
        )
        return Stage("eager fast path", "The part is sound on the unfused path.", "fastpath=off"), [remedy]
    return Stage("kernel", f"{subject.label} runs operator by operator, and no fast path makes it."), []


def find_stage(subject: BackendUnderTest, part: Part) -> Finding:
    """`part` shows the fault. Each remedy is tried on it before it is tried on the whole model."""
    trial = partial(subject.trial, part)
    for kind, finder in ((Inductor, _compiled), (OnnxRuntime, _onnxruntime), (OpenVino, _openvino)):
        if issubclass(subject.runner, kind):
            return finder(subject, trial)
    if subject.is_eager:
        return _eager(subject, trial)
    return Stage(subject.label, "This backend has no stages that can be switched off."), []


def lowered_precision(subject: BackendUnderTest, lowered: str) -> Finding:
    """For a backend that says itself that it computes in less precision than was asked for."""

    def remedies() -> Iterator[Remedy]:
        if issubclass(subject.runner, OpenVino) and subject.working == torch.float32:
            hint = {"INFERENCE_PRECISION_HINT": floats.dtype_option(subject.working)}
            lines = f'compiled = openvino.compile_model(converted, "CPU", {hint!r})'
            yield Remedy("raise the precision", lines, {"dtype": subject.working})
        elif issubclass(subject.runner, OnnxRuntime):
            providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
            yield Remedy(
                "switch off TF32",
                f'session = onnxruntime.InferenceSession("model.onnx", providers={providers})',
                {"tf32": False},
            )
        elif "tf32" in subject.runner.accepts:
            flags = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")
            yield Remedy(
                "switch off TF32",
                "\n".join(f'torch.backends.{each}.fp32_precision = "ieee"' for each in flags),
                {"tf32": False},
            )

    return Stage("precision", f"{subject.label} uses {lowered}"), list(remedies())
