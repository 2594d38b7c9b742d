"""A check that did not really run never passes."""

import os
import random
import subprocess
import sys

import pytest
import torch
from helpers import against
from torch import nn

import samebits as sb


@pytest.mark.parametrize("variable", ["TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS"])
def test_compilation_that_is_switched_off_or_fails_quietly(variable):
    program = "import torch, samebits as sb; print(sb.compare(torch.nn.ReLU(), torch.randn(2, 9)).verdict)"
    broken = {variable: "1", "CXX": "/bin/false", "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | broken, capture_output=True, text=True)
    assert done.stdout.strip() == "inconclusive", done.stderr


def test_the_recompile_limit(x):
    calls = [(x @ x.T, str(number)) for number in range(12)]
    result = sb.compare(lambda x, name: (x @ x, int(name)), calls, ["eager", "inductor"])
    assert result.verdict == "inconclusive"
    assert "ran uncompiled" in str(result)


def test_many_comparisons_do_not_share_one_recompile_limit(x):
    assert all(sb.compare(nn.Linear(64, 2 + size, bias=False), x).ok for size in range(10))


def test_a_graph_break_unless_it_is_declared(x):
    def model(x):
        return torch.compiler.disable(torch.sin)(x @ x.T) @ x

    assert "graph break" in str(result := sb.compare(model, x, ["eager", "inductor"]))
    assert result.verdict == "inconclusive"
    assert sb.compare(model, x, ["eager", "inductor:partial=on"]).ok


def test_a_compiler_that_fails(mlp, x):
    from torch._inductor import config

    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}):
        assert sb.compare(mlp, x, ["eager", "inductor"]).verdict == "inconclusive"


@pytest.mark.parametrize("backend", ["cudagraphs", "onnxruntime:provider=CUDA", "onnxruntime:dtype=bf16"])
def test_a_backend_that_this_machine_cannot_honour(mlp, x, backend):
    assert sb.compare(mlp, x, ["eager", backend]).verdict == "inconclusive"
    with pytest.raises(sb.CannotRun):
        sb.run(mlp, x, backend)


def test_a_model_that_does_not_export(x):
    result = sb.compare(lambda x: x + 1 if x.sum() > 0 else x - 1, x, ["eager", "onnxruntime"])
    assert (result.verdict, "Exporting to ONNX failed" in str(result)) == ("inconclusive", True)


def test_a_library_that_received_no_call(x):
    assert "received no call" in str(result := sb.compare(nn.ReLU(), x, ["mkl", "openblas"]))
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    "model", [nn.Dropout(), lambda x: x + random.random(), lambda x: x + torch.randn_like(x) / 1e7]
)
def test_a_random_model(model, x):
    assert "from run to run" in str(result := sb.compare(model, x, ["eager", "eager"]))
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize("model", [lambda x: None, lambda x: x * torch.nan, lambda x: x[:, :0]])
def test_outputs_without_a_number(model, x):
    assert sb.compare(model, x, ["eager", "eager"]).verdict == "inconclusive"


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_output_without_a_finite_number_is_not_excused_by_another(bad, x):
    result = sb.compare(lambda x: {"count": x.gt(0).sum(1), "scores": x.abs() * bad}, x, ["eager", "eager"])
    assert (result.verdict, "scores holds no finite number" in str(result)) == ("inconclusive", True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_sample_without_a_number_on_every_backend_is_not_ok(bad, x):
    result = sb.compare(lambda rows: rows.index_fill(0, torch.tensor(3), bad), x, ["eager", "eager"])
    assert (result.verdict, result.nan_samples, result.ok) == ("identical", [3], False)


def test_a_model_that_magnifies_rounding_to_the_size_of_its_outputs(x):
    def chaotic(x):
        for _ in range(60):
            x = (3 * x).sin() * 2
        return x

    assert against(chaotic, x, lambda x: chaotic(x.double()).float()).verdict == "inconclusive"
    assert against(chaotic, x, chaotic).verdict == "identical"
