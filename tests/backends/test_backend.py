import contextlib
import threading
from collections import namedtuple

import pytest
import torch
from helpers import MISSING
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samebits as sb

Pair = namedtuple("Pair", "low high")
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.lock = nn.Linear(64, 3), threading.Lock()

    def forward(self, x, *, shift, scale=1.0):
        y = self.layer(x) * scale + shift
        return {"pair": Pair(y.amin(1), y.amax(1)), "all": [y, None]}


@pytest.mark.parametrize("backend", ["eager", "inductor", "onnxruntime", "openvino:dtype=f32", "mkl", "eager:batch=3"])
def test_run_returns_the_models_own_structure(backend, x):
    model, call = Nested().eval(), sb.Call((x,), {"shift": torch.randn(8, 3), "scale": 2.0})
    output, expected = sb.run(model, call, backend), model(*call.args, **call.kwargs)
    assert isinstance(output["pair"], Pair)
    torch.testing.assert_close(output, expected)


def test_batch_splits_and_joins_calls(mlp, x):
    result = sb.compare(mlp, list(x.split(1)), ["eager", "eager:batch=4"])
    assert [side.evidence.details["batch sizes"] for side in result.sides] == ["1", "4"]
    assert result.ok


def test_a_call_without_one_sample_axis_is_never_split(x):
    result = sb.compare(lambda a, b: a @ b, (x, x.T), ["eager", "eager:batch=2"])
    assert (result.samples, result.verdict) == (1, "identical")


def test_eager_stays_eager_on_a_compiled_model(x):
    model = torch.compile(lambda x: x + torch.compiler.is_compiling())
    assert torch.equal(sb.run(model, x, "eager"), x)


def test_grad_mode_is_an_option(x):
    results = [sb.run(lambda x: torch.tensor(torch.is_grad_enabled()), x, on) for on in ("eager", "eager:grad=on")]
    assert results == [False, True]


def test_evidence_counts_kernels_and_threads(mlp, x):
    evidence = sb.compare(mlp, x, ["eager", "inductor:threads=1"]).sides[1].evidence
    assert (evidence.work, evidence.threads) == ("1 graphs with 1 kernels compiled, run 2 times", 1)


@pytest.mark.parametrize(
    "isa",
    [
        "default",
        "avx2",
        pytest.param(
            "avx512",
            marks=pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="needs an AVX-512 CPU"),
        ),
    ],
)
def test_an_instruction_set_is_read_back_from_a_child_process(isa, mlp, x):
    result = sb.compare(mlp, x, ["eager", f"openblas:isa={isa}"])
    assert (result.sides[1].evidence.details["instructions"], result.ok) == (isa, True), str(result)


@GPU
@pytest.mark.parametrize("backend", ["eager", "inductor", "cudagraphs"])
def test_a_gpu_without_tf32_gives_rounding(backend, mlp, x):
    assert sb.compare(mlp, [x, x * 2, x * 3], ["eager", f"{backend}:device=cuda,tf32=off"]).verdict == "rounding"


@GPU
def test_tf32_is_a_fault_until_it_is_declared():
    model, images = nn.Conv2d(64, 64, 3), torch.randn(4, 64, 32, 32)
    assert "TF32" in str(sb.compare(model, images, ["eager", "eager:device=cuda"]))
    assert sb.compare(model, images, ["eager", "eager:device=cuda,tf32=on"]).verdict == "rounding"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("inductr", "did you mean inductor"),
        ("eager:colour=red", "unknown option 'colour'"),
        ("eager:batch=0", "whole number"),
        ("eager:batch=1,batch=2", "twice"),
        ("eager:dtype=int8", "does not quantise"),
        ("eager:tf32=on", "add device=cuda"),
        ("onnxruntime:file=none.onnx", "file that exists"),
        ("python", "python:call="),
    ],
)
def test_a_bad_backend_says_how_to_fix_it(spec, message):
    with pytest.raises(sb.UsageError, match=message):
        sb.Backend.parse(spec)


WORDS = st.sampled_from(
    [*MISSING, ":", ",", "=", "batch", "dtype", "device", "file", "cuda", "f32", "9", "²", "\0", " "]
)


@given(st.lists(WORDS | st.text(max_size=3), max_size=8).map("".join))
def test_any_backend_string_parses_or_gets_a_clean_error(spec):
    with contextlib.suppress(sb.UsageError):
        assert sb.Backend.parse(spec).label == spec.strip()


def test_another_package_can_add_a_backend(tmp_path, monkeypatch, mlp, x):
    (tmp_path / "doubling.py").write_text(
        "import samebits as sb\n"
        "class Doubling(sb.Runner):\n"
        "    summary = 'wrong on purpose'\n"
        "    def forward(self, call): return 2 * self.module(*call.args, **call.kwargs)\n"
        "    def evidence(self): return sb.Evidence('doubling 1', self.precision, None, 'some calls')\n"
    )
    (info := tmp_path / "doubling-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: doubling\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[samebits.backends]\ndoubling = doubling:Doubling\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert sb.compare(mlp, x, ["eager", "doubling"]).faults[0].side == "doubling"
