"""A stand-alone program that shows a fault, for a bug report."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from samebits import floats, torch_private, trees
from samebits.backends.compiled import Inductor
from samebits.backends.eager import Eager
from samebits.backends.onnxruntime import LEVELS, OnnxRuntime
from samebits.backends.openvino import OpenVino, can_trace
from samebits.diagnosis.profiling import Flattened
from samebits.diagnosis.spelling import Speller
from samebits.diagnosis.tapping import flat, light_copy
from samebits.diagnosis.trials import BackendUnderTest, OutOfTime, Part
from samebits.diagnosis.visits import run_plainly
from samebits.errors import CannotRun, printable
from samebits.reference.envelope import Envelope

MOST_ELEMENTS = 2**22
_ASSERT = "torch.testing.assert_close"
_SCRIPT = """{title}
# It fails while the fault is there.
{imports}

import torch
import torch.nn.functional as F
from torch import Tensor, nn


{definitions}


def make_model():
    return {model}


def make_inputs():
    return {inputs}


def tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors(each)]
    return [value.detach()] if isinstance(value, Tensor) else []


def eager(model, args, kwargs):
    torch.backends.mha.set_fastpath_enabled(False)
    output = model(*args, **kwargs)
    torch.backends.mha.set_fastpath_enabled(True)
    return output


def backend(model, args, kwargs):
{backend}


def results(run):
    model, (args, kwargs) = make_model(), make_inputs()
    with torch.no_grad():
        return tensors({results})


expected = results(eager)
print("expected:", *expected, sep="\\n", flush=True)
actual = results(backend)
print("actual:", *actual, sep="\\n", flush=True)
{assertion}
print("The fault did not show.")
"""
_FLAT = """class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, *values):
        rest = list(values)

        def fill(value):
            if isinstance(value, dict):
                return {key: fill(each) for key, each in value.items()}
            if isinstance(value, (tuple, list)):
                return type(value)(map(fill, value))
            return rest.pop(0) if isinstance(value, Tensor) else value

        return self.model(*fill(given[0]), **fill(given[1]))

given = args, kwargs
flat, args = Flat().eval(), tuple(tensors(given))
"""
_ONNX = """os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

feed = {{f"input_{{place}}": each.cpu().numpy().copy() for place, each in enumerate(args)}}
with tempfile.TemporaryDirectory() as folder:
    torch.onnx.export({model}, args, f"{{folder}}/part.onnx", input_names=list(feed), verbose=False, {export})
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
    session = onnxruntime.InferenceSession(f"{{folder}}/part.onnx", settings{more})
outputs = session.run(None, {{each.name: feed[each.name] for each in session.get_inputs()}})
return [torch.as_tensor(each) for each in outputs]"""
_OPENVINO = """sys.modules["openvino_telemetry"] = None  # Otherwise OpenVINO reports its use.
import openvino

feed = [each.numpy().copy() for each in args]
converted = openvino.convert_model({source})
outputs = openvino.compile_model(converted, "CPU", {config!r})(feed)
return [torch.as_tensor(each) for each in outputs.to_tuple()]"""


def _backend(subject: BackendUnderTest, part: Part, imports: set[str]) -> str:
    """The body of the function that runs the part as the backend does."""
    options, lines, runner = subject.options, [], subject.runner
    nested = part.call.kwargs or not all(isinstance(each, torch.Tensor) for each in part.call.args)
    prefix, model = (_FLAT, "flat") if nested else ("", "model")
    if subject.runner is OnnxRuntime:
        imports |= {"import os", "import tempfile"}
        export = (
            "dynamo=False" if options.get("exporter") == "torchscript" else f"optimize={options.get('optimize', True)}"
        )
        more = f", disabled_optimizers={list(options['without'])}" if "without" in options else ""
        if "device" in options and options["device"].type == "cuda":
            more += ', providers=["CUDAExecutionProvider"]'
        return prefix + _ONNX.format(model=model, export=export, level=LEVELS[options.get("opt", "all")], more=more)
    if subject.runner is OpenVino and "via" not in options:
        imports.add("import sys")
        config = {"INFERENCE_PRECISION_HINT": floats.dtype_option(options["dtype"])} if "dtype" in options else {}
        exported = f"torch.export.export({model}, args), input=[tensor.shape for tensor in args]"
        source = f"{model}, example_input=args" if can_trace() else exported
        return prefix + _OPENVINO.format(source=source, config=config)
    if subject.served is not subject.model or not (subject.runner is Eager or issubclass(subject.runner, Inductor)):
        raise CannotRun(f"{subject.label} cannot be set up in a few lines.")
    if "threads" in options:
        lines.append(f"torch.set_num_threads({options['threads']})")
    if issubclass(runner, Inductor):
        chosen = {"backend": options.get("compiler", runner.compiler), "dynamic": options.get("dynamic")}
        config = torch_private.inductor_settings(options.get("mode")) | options.get("config", {})
        chosen["options"] = config if config and chosen["backend"] == "inductor" else None
        given = "".join(f", {key}={value!r}" for key, value in chosen.items() if value not in (None, "inductor"))
        lines.append(f"model = torch.compile(model{given})")
    grad = ["with torch.enable_grad():", "    return model(*args, **kwargs)"]
    return "\n".join(lines + (grad if options.get("grad") else ["return model(*args, **kwargs)"]))


def _assertion(subject: BackendUnderTest, part: Part) -> str:
    """One that fails on the fault, and would not on rounding."""
    expected = [floats.real(each).cpu() for each in flat(run_plainly(light_copy(part.module), part.call))]
    sizes = torch.cat([torch.zeros(0), *(each.double().flatten() for each in expected)]).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    rtol = floats.epsilon(subject.working) ** 0.5
    atol = rtol * (float(sizes.median()) if len(sizes) else 1.0)
    overall = f"{_ASSERT}(actual, expected, rtol={rtol:.2g}, atol={atol:.2g}, equal_nan=True, check_device=False)"
    outcome = subject.trial(part)
    if not (outcome.side and outcome.fault and outcome.fault.kind in ("values", "precision")):
        return overall
    actual = flat(outcome.side.observe(part.call).value)
    reference = subject.reference(Flattened(part.module))
    worst = Envelope(reference, part.call, reference.truth(part.call), subject.lab.seed).settle(trees.leaves(actual))
    place, position = int(worst.path), worst.position
    got, want = floats.real(actual[place])[position], expected[place][position]
    gap = float(floats.distance(got, want))
    if not want.is_floating_point() or gap > 2 * (atol + rtol * abs(float(want))) or actual[place].is_complex():
        return overall
    return (
        "# The fault is small. It stands out most from rounding in this element.\n"
        f"actual, expected = actual[{place}][{position}].item(), expected[{place}][{position}].item()\n"
        f"{_ASSERT}(actual, expected, rtol=0, atol={gap / 2:.2g})"
    )


def write_script(subject: BackendUnderTest, part: Part, crashes: bool) -> str:
    """Raises `CannotRun` unless the script shows the fault in a fresh process."""
    if sum(map(torch.numel, (*part.call.tensors.values(), *part.module.state_dict().values()))) > MOST_ELEMENTS:
        raise CannotRun(f"the fault did not show on fewer than {MOST_ELEMENTS:,} numbers.")
    speller = Speller()
    model, inputs = speller(part.module), speller((part.call.args, part.call.kwargs))
    backend = _backend(subject, part, speller.imports)
    run = "run(model, args, kwargs)"
    script = _SCRIPT.format(
        title=f"# {printable(subject.label)} differs from unfused eager PyTorch. Seen with torch {torch.__version__}.",
        imports="\n".join(sorted(speller.imports)),
        definitions="\n\n\n".join(speller.definitions.values()),
        model=model,
        inputs=inputs,
        backend="\n".join(f"    {line}".rstrip() for line in backend.splitlines()),
        results=f"[{run}, args, kwargs, list(model.buffers())]" if subject.runner.writes_inputs else run,
        assertion=_assertion(subject, part),
    )
    _check(script, subject, crashes)
    return script


def _check(script: str, subject: BackendUnderTest, crashes: bool) -> None:
    subject.lab.check_time()
    seconds = min(10 * subject.lab.timeout, subject.lab.deadline - time.monotonic())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fault.py").write_text(script, encoding="utf-8")
        try:
            command = [sys.executable, "-P", "fault.py"]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
    compared = "\nactual:" in done.stdout and "AssertionError" in done.stderr
    crashed = crashes and done.stdout.startswith("expected:") and "\nactual:" not in done.stdout
    if not (done.returncode and (compared or crashed)):
        last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
        raise CannotRun(f"the one that was written did not show the fault in a fresh process ({last[:200]}).")
