"""Healthy backends raise no false alarm."""

import numpy as np
import pytest
import torch
from helpers import against, faults
from torch import nn
from zoo import Zoo

import samebits as sb
from samebits.reference.model import Reference


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_eager_is_within_rounding_on_every_operator(dtype):
    result = sb.compare(Zoo(), list(torch.randn(3, 8, 64).to(dtype)), ["eager", "eager"])
    assert result.verdict == "identical", str(result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_a_small_step_at_a_tie_in_half_precision_is_rounding(dtype, seed):
    values = torch.randn(4, 4096).to(dtype)
    assert sb.compare(lambda x: (x * 37).floor(), values, ["eager", "eager"], seed=seed).verdict == "identical"


@pytest.mark.parametrize("backend", ["inductor", "onnxruntime", "openvino:dtype=f32"])
def test_other_backends_are_within_rounding_on_every_operator(backend, x):
    result = sb.compare(Zoo(), x, ["eager", backend])
    assert result.verdict == "rounding", str(result)


@pytest.mark.parametrize("values", [torch.rand(4, 50_000), torch.full((4, 50_000), 0.1)])
def test_a_long_sum_in_one_line_is_rounding(values):
    result = against(lambda x: x.sum(1), values, lambda x: np.cumsum(x.numpy(), 1)[:, -1])
    assert result.verdict == "rounding"


@pytest.mark.parametrize(
    ("build", "args"),
    [
        (lambda: lambda a, b: a @ b.T, lambda: (torch.full((2, 50_000), 0.1), torch.full((2, 50_000), 0.3))),
        (lambda: lambda x: torch.zeros(2).index_add(0, torch.arange(len(x)) % 2, x), lambda: (torch.rand(40_000),)),
        (lambda: nn.EmbeddingBag(10, 4, mode="sum"), lambda: (torch.randint(10, (2, 5000)),)),
    ],
)
def test_long_sums_inside_other_operators_are_rounding(build, args):
    assert sb.compare(build(), args(), ["eager", "eager"]).verdict == "identical"


def test_a_tie_broken_the_other_way_is_a_changed_answer():
    values = torch.tensor([[0.0, 5, 5, 1], [9, 1, 2, 3]])
    result = against(lambda x: x.argmax(1), values, lambda x: 3 - x.flip(1).argmax(1))
    assert (result.verdict, result.flips, result.ok) == ("rounding", [0], False)


def test_a_floor_that_rounding_tips_is_no_fault():
    values = torch.arange(1.0, 400).view(1, -1) * 0.7
    assert against(lambda x: (x / 0.7).floor(), values, lambda x: (x * (1 / 0.7)).floor()).verdict == "rounding"


@pytest.mark.parametrize("model", [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x / x.abs().max()])
def test_samples_that_depend_on_their_neighbours_are_judged_together(model, x):
    assert sb.compare(model, [x, x * 2], ["eager", "eager"]).verdict == "identical"


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(64, 32, batch_first=True),
        lambda: nn.GRU(64, 32),
        lambda: nn.TransformerEncoderLayer(64, 4, 32, batch_first=True).eval(),
        lambda: nn.BatchNorm1d(8),
        lambda: lambda x: torch.fft.rfft(x),
        lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x).conj()).abs(),
        lambda: lambda x: torch.linalg.solve(x[:, :, :8] + 4 * torch.eye(8), x),
        lambda: lambda x: torch.cdist(x, x.flip(0)),
        lambda: lambda x: x[x > 0].unique(),
        lambda: lambda x: x.view(torch.int32) >> 20,
        lambda: lambda x: (x.sum().item(), {"name": "text"}),
    ],
)
def test_fused_and_unusual_operators_have_a_reference(build):
    result = sb.compare(build(), torch.randn(3, 8, 64), ["eager", "eager"])
    assert result.verdict == "identical", str(result)


def reference(model, *args):
    truth = Reference(sb.load_model(model).module, None, torch.float32, 0).truth(sb.Call(args))
    return truth.outputs[""]


def test_the_reference_widens_inner_casts_to_the_working_precision(x):
    assert torch.equal(reference(lambda x: (x.float() / 3).exp(), x), (x.double() / 3).exp())


def test_the_reference_follows_writes_through_views(x):
    def model(x):
        y = x / 3
        y[:, ::2].mul_(0.1)
        y.T[0] = y[:, 1] / 7
        return y

    assert torch.equal(reference(model, x), model(x.double()))


def test_the_reference_shows_the_model_its_own_dtype(x):
    assert reference(lambda x: x * 0 + torch.finfo(x.dtype).eps, x)[0, 0] == 2.0**-23


def test_nan_that_the_inputs_hold_is_agreement(x):
    x[2, 3] = torch.nan
    result = sb.compare(torch.exp, x, ["eager", "eager"])
    assert (result.verdict, result.findings) == ("identical", set())


def test_nan_from_finite_inputs_is_a_finding(x):
    result = sb.compare(torch.log, x.abs().index_fill(0, torch.tensor([4]), -1), ["eager", "eager"])
    assert (result.verdict, result.nan_samples, result.findings) == ("identical", [4], {"nan"})


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.arange(700) % 3 > 0}, {"attn_mask": torch.eye(700)}],
)
def test_the_reference_of_long_attention_is_that_of_the_whole(options):
    def attend(x):
        given = {name: each.to(x) if name == "attn_mask" and each.ndim == 2 else each for name, each in options.items()}
        return nn.functional.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True, **given)

    x = torch.randn(1, 4, 700, 8)
    truth = Reference(sb.load_model(attend).module, None, torch.float32, 0).truth(sb.Call(x)).outputs[""]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert (truth - attend(x.double())).abs().max() < 1e-12


def test_numbers_drawn_from_a_seed_are_judged(x):
    def noisy(x):
        return x + torch.randn(64, generator=torch.Generator().manual_seed(1))

    assert faults(against(noisy, x, lambda x: noisy(x) * 1.0001)) == [("served", "values")]


def test_a_softmax_over_masked_scores_is_rounding():
    def by_powers_of_two(scores):
        powers = torch.exp2((scores - scores.amax(1, keepdim=True)) * 1.4426950408889634)
        return powers / powers.sum(1, keepdim=True)

    scores = (torch.randn(8, 64) * 10).index_fill(1, torch.tensor([3]), -torch.inf)
    assert against(lambda scores: scores.softmax(1), scores, by_powers_of_two).verdict == "rounding"


def test_a_write_that_changes_an_input_by_rounding_alone_is_no_fault(x):
    assert sb.compare(lambda x: x.add_(9).sub_(9).sum(1), x, ["eager", "eager"]).verdict == "identical"
