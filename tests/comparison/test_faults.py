"""Each kind of fault is caught and put on the right side. The faults are planted, so no release can mend them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import against, faults
from torch import nn

import samebits as sb
from samebits.comparison.criteria.judge import ReferenceJudge, Seen
from samebits.reference.model import Reference


def crash(output):
    raise RuntimeError("kernel missing")


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda y: y.flip(1), "values"),
        (lambda y: y + 0.05, "values"),
        (lambda y: y.index_fill(1, torch.tensor([2]), torch.nan), "nonfinite"),
        (lambda y: y / 0, "nonfinite"),
        (lambda y: y[:, :4], "shape"),
        (lambda y: y[:1], "shape"),
        (lambda y: (y, y), "shape"),
        (lambda y: None, "shape"),
        (lambda y: y.double(), "dtype"),
        (lambda y: y.bfloat16().float(), "precision"),
        (crash, "crash"),
    ],
)
def test_a_spoiled_output_is_a_fault_of_its_kind(mlp, x, spoil, kind):
    result = against(mlp, x, lambda x: spoil(mlp(x)))
    assert (result.verdict, faults(result), result.ok) == ("fault", [("served", kind)], False)


@pytest.mark.parametrize(
    ("model", "served"),
    [
        (lambda x: x * 1.000008, lambda x: x),
        (lambda x: x - x.half().to(x.dtype), torch.zeros_like),
        (lambda x: x.softmax(0), lambda x: x.softmax(1)),
        (lambda x: (x.T * 2).argmax(), lambda x: (x * 2).argmax()),
        (lambda x: F.softplus(x, beta=2), F.softplus),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: F.layer_norm(x, (64,), eps=1e-3), lambda x: F.layer_norm(x, (64,))),
        (lambda x: x.var(1), lambda x: x.var(1, correction=0)),
        (lambda x: torch.log1p(x * 1e-6), lambda x: torch.log(1 + x * 1e-6)),
        (lambda x: ((x * 4).round() / 2).round(), lambda x: ((x * 4).round() / 2 + 0.5).floor()),
        (lambda x: x.long() // 2, lambda x: torch.div(x.long(), 2, rounding_mode="trunc")),
        (lambda x: x.where(x < 2, torch.nan).amax(1), lambda x: x.where(x < 2, -9).amax(1)),
    ],
)
def test_a_subtly_different_formula_is_a_fault(x, model, served):
    assert [side for side, _ in faults(against(model, x, served))] == ["served"]


@pytest.mark.parametrize("factor", [1.000008, 1.0003, 1.003])
@pytest.mark.parametrize("prepare", [torch.clone, torch.round, torch.ones_like, lambda x: x.bfloat16().float()])
def test_a_lost_factor_is_not_put_down_to_precision(x, prepare, factor):
    (fault,) = against(lambda x: x * factor, prepare(x), lambda x: x).faults
    assert (fault.kind, "off by about" in fault.message) == ("values", True)


@pytest.mark.parametrize("spoil", [lambda y: y * 1.0003, lambda y: y * 1.003, lambda y: y + 1e-4, lambda y: y + 1e-3])
def test_a_constant_error_as_large_as_half_precisions_is_named(mlp, x, spoil):
    (fault,) = against(mlp, x, lambda x: spoil(mlp(x))).faults
    assert (fault.kind, "most are off by about" in fault.message) == ("values", True)


def test_large_elements_do_not_hide_a_fault_in_small_ones(x):
    scale = torch.ones(8, 64) * 1e6
    scale[3, 7] = 1e-6
    result = against(lambda x: x * scale, x, lambda x: (x * scale).where(scale > 1, 0))
    assert (result.verdict, result.faults[0].sample) == ("fault", 3)


def test_a_fault_in_bfloat16_is_not_lost_in_its_rounding(mlp, x):
    mlp, x = mlp.bfloat16(), x.bfloat16()
    assert against(mlp, x, lambda x: mlp(x) * 1.1).verdict == "fault"


def test_one_wrong_sample_among_many_is_found():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))
    calls = list(torch.randn(2048, 2048).split(64))
    calls[25][9, 0] = 77

    def served(x):
        return torch.cat([model(part) for part in x.split(32)]) * (1 + 0.01 * (x[:, :1] == 77))

    result = against(model, calls, served)
    assert result.faults[0].sample == 25 * 64 + 9
    assert len(result.sides[0].errors) < 2048


def test_two_backends_that_agree_on_a_wrong_value_do_not_pass(x):
    result = sb.compare(lambda x: (x + 100).exp() / (x + 100).exp().sum(1, keepdim=True), x, ["eager", "eager"])
    assert faults(result) == [("eager", "nonfinite"), ("eager #2", "nonfinite")]


def test_the_validated_side_can_be_the_faulty_one(mlp, x):
    assert faults(sb.compare(mlp, x, [sb.Backend.from_callable(lambda x: -mlp(x), "old"), "eager"])) == [
        ("old", "values")
    ]


def test_a_write_to_an_input_is_a_fault(mlp, x):
    before = x.clone()
    assert faults(against(mlp, x, lambda x: (mlp(x), x.zero_())[0])) == [("served", "side effect")]
    assert torch.equal(x, before)


def test_a_write_that_is_left_out_is_a_fault(x):
    assert faults(against(lambda x: x.mul_(2) + 1, x, lambda x: x * 2 + 1)) == [("served", "side effect")]


def test_an_export_that_loses_a_buffer_update_is_a_fault(x):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(64))

        def forward(self, x):
            self.total += x.sum(0)
            return x + self.total

    model = Running()
    assert sb.compare(model, [x, x], ["eager", "eager"]).verdict == "identical"
    assert faults(sb.compare(model, x, ["eager", "onnxruntime"])) == [("onnxruntime", "side effect")]
    assert not model.total.any()


def test_lowered_precision_is_a_fault_until_it_is_declared(mlp, x):
    def served(x):
        with torch.autocast("cpu", torch.bfloat16):
            return mlp(x).float()

    assert "declare it with dtype=bf16" in str(against(mlp, x, served))
    assert against(mlp, x, served, dtype="bf16").verdict == "rounding"


def test_a_real_compiler_fault_is_caught(mlp, x):
    from torch._inductor import config

    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        assert [side for side, _ in faults(sb.compare(mlp, x, ["eager", "inductor"]))] == ["inductor"]


def test_assert_same_explains(mlp, x):
    assert sb.assert_same(mlp, x, ["eager", "eager"]).ok
    with pytest.raises(AssertionError, match="bad has wrong values"):
        sb.assert_same(mlp, x, ["eager", sb.Backend.from_callable(lambda x: -mlp(x), "bad")])


def test_the_worst_pair_is_the_verdict(mlp, x):
    result = sb.compare(mlp, x, ["eager", "eager", "openblas", sb.Backend.from_callable(lambda x: -mlp(x))])
    assert [pair.verdict for pair in result.pairs] == ["identical", "rounding", "fault"]
    assert result.verdict == "fault"


@pytest.mark.parametrize(
    ("given", "partial", "words"),
    [
        ({"sum": 0}, True, None),
        ({"sum": 1}, True, "wrong values"),
        ({}, True, "0 outputs for 3"),
        ({"sum": 0}, False, "without 'max', 'min'"),
        ({"sum": 0, "mean": 0}, True, "with 'mean'"),
    ],
)
def test_a_partial_backend_is_judged_on_the_outputs_that_it_has(x, given, partial, words):
    model = sb.load_model(lambda x: {"sum": x.sum(1), "max": x.amax(1), "min": x.amin(1)})
    seen = Seen("served", {name: x.sum(1) + error for name, error in given.items()}, {}, partial=partial)
    (ruling,) = ReferenceJudge(Reference(model.module, None, torch.float32, 0), 0).rule(
        sb.Call(x), [seen], None, range(len(x))
    )
    assert words in ruling.fault.message if words else ruling.fault is None
