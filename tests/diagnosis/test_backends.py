"""Each real backend, from the model to a script that fails in a fresh process."""

import math
import subprocess
import sys

import pytest
import torch
from helpers import needs
from hypothesis import given
from hypothesis import strategies as st
from planted import Apply, Block, buried, rows
from torch import nn

import samebits as sb
from samebits import trees
from samebits.backends.onnxruntime import OnnxRuntime
from samebits.backends.openvino import OpenVino, can_trace
from samebits.diagnosis.stages import _needed, find_stage
from samebits.diagnosis.trials import BackendUnderTest, Lab

OFFSET = 0.5


class WrongWhenExported(Block):
    def forward(self, x):
        converting = torch.jit.is_tracing() if hasattr(torch.jit, "trace") else torch.compiler.is_exporting()
        exporting = converting or torch.onnx.is_in_onnx_export()
        return self.linear(x) + (math.sqrt(OFFSET) if exporting else 0)


class WrongOnTheFastPath(nn.Module):
    def forward(self, x):
        """Too little for any tolerance that suits the other elements."""
        return x.relu() + 1e-8 * (torch.backends.mha.get_fastpath_enabled() and not torch.is_grad_enabled())


def test_a_relu_that_inductor_compiles_wrongly(tmp_path):
    with torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        found = sb.locate(nn.Sequential(Apply(torch.neg), nn.ReLU()).eval(), torch.randn(40, 40))
    assert (found.module, found.confirmed, found.stage.name, found.fix.title) == ("1", True, "Inductor", "keep 1 eager")
    assert ("samebits" in found.script, len(found.script) < 2000) == (False, True)
    (tmp_path / "mended.py").write_text(found.script.replace("'accuracy'", "None"))
    assert subprocess.run([sys.executable, tmp_path / "mended.py"], capture_output=True).returncode == 0


@pytest.mark.parametrize("backend", [needs("onnxruntime"), needs("openvino", "openvino:dtype=f32")])
def test_a_module_that_exports_wrongly(backend):
    found = sb.locate(buried(WrongWhenExported(), at=1, depth=1), rows(), ["eager", backend])
    assert (found.module, found.confirmed, "class WrongWhenExported" in found.script) == ("1", True, True)
    conversion = "OpenVINO conversion" if can_trace() else "OpenVINO conversion or kernel"
    assert found.stage.name == ("ONNX export" if backend == "onnxruntime" else conversion)


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_an_onnx_runtime_optimiser_is_named(backend):
    class WrongIfFused(OnnxRuntime):
        """Magnifies what ONNX Runtime's real fusion of a scale into a product does to the last bits."""

        def forward(self, call):
            fused = super().forward(call)
            return fused + 1e5 * (fused - unfused)

    model, x = Apply(lambda x: (x * 0.3) @ x), torch.randn(8, 8)
    unfused = sb.run(model, x, f"{backend}:opt=off")
    subject = BackendUnderTest(sb.Backend("wrong", WrongIfFused, {}), sb.load_model(model), sb.Call(x), Lab())
    stage, (remedy,) = find_stage(subject, subject.whole)
    assert (stage.name, stage.setting) == ("ONNX Runtime optimiser", "MatMulScaleFusion")
    assert "disabled_optimizers=['MatMulScaleFusion']" in remedy.lines


@pytest.mark.parametrize("backend", [needs("openvino")])
def test_a_default_that_lowers_the_precision_is_the_stage(backend):
    class Coarse(OpenVino):
        """As on a CPU that has bfloat16."""

        def forward(self, call):
            output = super().forward(call)
            if "dtype" in self.options:
                return output
            self._used = torch.bfloat16
            return trees.map_tensors(output, lambda each: each.bfloat16().float())

    found = sb.locate(buried(depth=1), rows(), ["eager", sb.Backend(backend, Coarse, {})])
    assert (found.stage.name, found.confirmed, "'f32'" in found.fix.lines) == ("precision", False, True)


def test_the_validated_backend_can_be_the_faulty_one():
    found = sb.locate(buried(WrongOnTheFastPath(), at=2, depth=2), rows(), ["eager", "eager:grad=on"])
    assert (found.module, found.confirmed, found.backends) == ("2", True, ("eager:grad=on", "eager"))
    assert (found.stage.name, bool(found.script)) == ("eager fast path", True)
    assert (found.fix.lines, torch.backends.mha.get_fastpath_enabled()) == (
        "torch.backends.mha.set_fastpath_enabled(False)",
        True,
    )


def test_a_script_that_does_not_show_the_fault_is_withheld(monkeypatch):
    class Mended(nn.Module):
        def forward(self, x):
            return x + (torch.is_grad_enabled() and hasattr(torch, "only_in_this_process"))

    monkeypatch.setattr(torch, "only_in_this_process", True, raising=False)
    found = sb.locate(buried(Mended()), rows(), ["eager", "eager:grad=on"])
    assert (found.module, found.script, "fresh process" in found.skipped[-1]) == ("2", None, True)


@given(st.sets(st.integers(0, 19), min_size=1, max_size=2))
def test_bisection_finds_the_switches_that_help(wanted):
    found = _needed(range(20), lambda switches: wanted <= set(switches))
    assert list(found) == (list(wanted) if len(wanted) == 1 else list(range(max(wanted) + 1)))
    assert _needed(range(20), lambda switches: False) is None


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_a_file_exported_from_other_weights_is_named_as_the_cause(mlp, x, backend, tmp_path):
    torch.onnx.export(mlp, (x,), tmp_path / "stale.onnx", verbose=False)
    mlp[2].bias.data += 0.01
    found = sb.locate(mlp, x, ["eager", f"{backend}:file={tmp_path / 'stale.onnx'}"])
    assert (found.verdict, found.module, "the fault is in your file" in str(found)) == ("fault", None, True)
