import importlib.resources
import json

import jsonschema
import pytest
import torch
from helpers import against, faults, rounded
from quantised_files import Convolutional, exported, quantised, subject
from torch import nn

import samebits as sb

SCHEMA = json.loads(importlib.resources.files("samebits.reports").joinpath("report.schema.json").read_text())


@pytest.fixture
def x():
    return torch.randn(64, 64)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_an_honest_callable_is_quantisation_and_is_said_to_be_unopened(mlp, x, format):
    result = against(mlp, x, rounded(mlp, format), dtype=format)
    (pair,) = result.pairs
    assert (result.verdict, pair.second.format, result.ok) == ("quantisation", format, not result.flips)
    assert [answer.status for answer in pair.questions.values()] == ["not checkable", "not checkable", "answered"]
    assert "only gross faults can show" in str(result)
    with torch.no_grad():
        noise = (rounded(mlp, format)(x) - mlp(x)).norm() / mlp(x).norm()
    assert pair.cost.sqnr == pytest.approx(-20 * float(noise.log10()), abs=0.01)
    assert (pair.at_risk, pair.distances.max_ulps) == (None, None)
    jsonschema.validate(result.to_dict(), SCHEMA)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda y: y * 10, "wrong gain"),
        (lambda y: y / 2, "wrong gain"),
        (lambda y: -y, "wrong sign"),
        (lambda y: y.mean(0).expand_as(y), "same for every sample"),
        (lambda y: y.roll(1, 0), "no longer follows"),
        (lambda y: y + 1, "coarsest honest use"),
    ],
)
def test_gross_mistakes_are_faults(mlp, x, mistake, words, format):
    served = rounded(mlp, format)
    result = against(mlp, x, lambda x: mistake(served(x)), dtype=format)
    assert (faults(result), result.causes) == ([("served", "values")], [])
    assert words in result.faults[0].message
    assert result.pairs[0].questions["soundness"].status == "failed"


def test_the_allowed_error_follows_the_format(mlp, x):
    verdicts = [against(mlp, x, lambda x: mlp(x) + 0.05, dtype=format).verdict for format in ("int8", "int4")]
    assert verdicts == ["fault", "quantisation"]


def test_a_large_bias_does_not_hide_a_constant(x):
    layer = nn.Linear(64, 4)
    layer.bias.data += 1e3
    assert against(layer, x, lambda x: layer.bias.expand(len(x), 4), dtype="int8").verdict == "fault"


def test_a_mask_does_not_hide_the_other_values(mlp, x):
    def masked(x, sign=1):
        return (sign * mlp(x)).masked_fill(x[:, :5] > 1, -1e9)

    assert against(masked, x, lambda x: masked(x, -1), dtype="int8").verdict == "fault"


def test_shapes_and_nans_are_still_judged(mlp, x):
    assert faults(against(mlp, x, lambda x: mlp(x)[:, :2], dtype="int8")) == [("served", "shape")]
    one_nan = torch.ones(64, 1).index_fill(0, torch.tensor(40), torch.nan)
    assert faults(against(mlp, x, lambda x: mlp(x) * one_nan[: len(x)], dtype="int8")) == [("served", "nonfinite")]


def test_too_few_or_equal_samples_are_inconclusive(mlp, x):
    for inputs in (x[:1], x[:1].repeat(16, 1)):
        result = against(mlp, inputs, rounded(mlp), dtype="int8")
        assert (result.verdict, "too few or too alike" in str(result)) == ("inconclusive", True)


def test_calls_of_different_lengths_count_together(mlp):
    calls = [torch.randn(1, length, 64) for length in range(2, 10)]
    assert against(mlp, calls, rounded(mlp), dtype="int8").verdict == "quantisation"
    assert against(mlp, calls, lambda x: mlp(x * 0), dtype="int8").verdict == "fault"


def test_integer_outputs_must_follow_too(mlp, x):
    served = rounded(mlp, "int4")
    assert against(lambda x: mlp(x).argmax(1), x, lambda x: served(x).argmax(1), dtype="int4").verdict == "quantisation"
    assert against(lambda x: mlp(x).argmax(1), x, lambda x: served(x).argmin(1), dtype="int4").verdict == "fault"


def test_boxes_may_change_places(x):
    layer = nn.Linear(64, 40)

    def detect(outputs):
        rows = outputs.view(-1, 8, 5)
        rows = rows.gather(1, rows[..., 4:].argsort(1).expand(-1, -1, 5))
        return {"boxes": torch.cat([rows[..., :2], rows[..., :2] + rows[..., 2:4].exp()], -1), "scores": rows[..., 4]}

    served = rounded(layer, "int4")
    assert against(lambda x: detect(layer(x)), x, lambda x: detect(served(x)), dtype="int4").verdict == "quantisation"
    assert against(lambda x: detect(layer(x)), x, lambda x: detect(served(-x)), dtype="int4").verdict == "fault"


def test_a_stream_is_followed_from_call_to_call():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(16, 8)

        def forward(self, x, state=None):
            state = self.cell(torch.cat([x, x * 0 if state is None else state], 1)).tanh()
            return state * 2, state

    cell, calls, options = Cell(), [torch.randn(1, 8) for _ in range(12)], {"answer": "stream:1=state", "dtype": "int8"}
    served = rounded(cell)
    assert against(cell, calls, served, **options).verdict == "quantisation"
    assert against(cell, calls, lambda x, state=None: served(x), **options).verdict == "fault"


def test_whether_embeddings_may_be_mixed(x):
    layer = nn.Linear(64, 32)
    good, coarse = (
        against(layer, x, served, dtype="int4", answer="neighbours").pairs[0].cost.mixing
        for served in (rounded(layer), lambda x: layer(x) + 0.25 * torch.randn(32, generator=torch.Generator()))
    )
    assert (good.allowed, coarse.allowed) == (True, False)


def test_a_file_needs_no_declaration_but_a_declared_precision_stands(tmp_path):
    module, x = subject(Convolutional)
    source = exported(module, x, tmp_path / "float.onnx")
    file = f"onnxruntime:file={quantised(source, 'QDQ', x)}"
    for model in (module, source):
        result = sb.compare(model, x, ["eager", file])
        assert (result.verdict, result.sides[1].format) == ("quantisation", "int8")
    assert [fault.kind for fault in sb.compare(module, x, ["eager", f"{file},dtype=f32"]).faults] == ["precision"]


def test_a_recording_is_judged_without_a_float_backend_and_keeps_its_answers(mlp, x, tmp_path):
    served, files = rounded(mlp), [tmp_path / name for name in ("float.run", "int8.run", "negated.run")]
    backends = ["eager", *(sb.Backend.from_callable(run, dtype="int8") for run in (served, lambda x: -served(x)))]
    verdicts = [sb.record(mlp, x, backend, file).verdict for backend, file in zip(backends, files, strict=True)]
    assert verdicts == ["rounding", "quantisation", "fault"]
    for model in (mlp, None):
        result = sb.compare(model, None, [f"recorded:file={file}" for file in files])
        assert [pair.verdict for pair in result.pairs] == ["quantisation", "fault"]


def test_an_audit_and_its_page(mlp, x, tmp_path):
    result = sb.audit(mlp, x, ["eager", sb.Backend.from_callable(rounded(mlp, "int4"), dtype="int4")], budget=5)
    assert (result.verdict, result.findings, result.searches) == ("quantisation", {"flips"}, [])
    sb.write_html(result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("SQNR" in page, '<th scope="row">ULP' in page, "at risk" in page) == (True, False, False)


def test_an_isolated_callable_is_not_imported_here_to_read_its_format(tmp_path, x):
    (tmp_path / "dies.py").write_text("import os\nos._exit(3)\n")
    result = sb.compare(nn.Identity(), x, ["eager", f"python:call={tmp_path / 'dies.py'}:serve"], isolate=True)
    assert (result.verdict, "exit code 3" in str(result)) == ("inconclusive", True)
