"""Sums whose partial sums are large, or whose terms repeat, are rounding. A small real error still is not."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import against, faults

import samebits as sb

SOUND = ("identical", "rounding")


def halves(length):
    return torch.linspace(1, -1, length).sign()


def alternating(length):
    return (-1.0) ** torch.arange(length)


def near_one(*shape):
    return 1 + 0.1 * torch.randn(shape)


def in_one_line(terms):
    """Running sums along the last axis, in the terms' own type. PyTorch would add in float64."""
    return torch.from_numpy(np.cumsum(terms.numpy(), -1))


def linear_in_lanes(x, weight, lanes):
    terms = (x[:, None] * weight).unflatten(-1, (-1, lanes))
    return in_one_line(terms.mT)[..., -1].sum(-1)


@pytest.mark.parametrize(("signs", "lanes"), [(halves, 1), (alternating, 4), (alternating, 16)])
def test_a_linear_layer_whose_large_partial_sums_cancel_is_rounding(signs, lanes):
    call = sb.Call((near_one(16, 2048), signs(2048) * near_one(32, 2048)))
    assert against(F.linear, call, lambda x, weight: linear_in_lanes(x, weight, lanes)).verdict == "rounding"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_product_that_is_summed_in_two_parts_is_rounding(dtype):
    def in_two_parts(x, weight):
        return F.linear(x[:, :512], weight[:, :512]) + F.linear(x[:, 512:], weight[:, 512:])

    call = sb.Call((near_one(16, 1024).to(dtype), (halves(1024) * near_one(32, 1024)).to(dtype)))
    assert against(F.linear, call, in_two_parts).verdict == "rounding"


@pytest.mark.parametrize(("dtype", "verdicts"), [(torch.float32, SOUND), (torch.bfloat16, ["inconclusive"])])
def test_a_bias_that_cancels_the_products_is_no_fault(dtype, verdicts):
    """In bfloat16, one rounding of the sum is as large as what the bias leaves."""
    call = sb.Call((near_one(16, 1024), near_one(32, 1024), torch.full((32,), -1024.0))).to(dtype)
    assert against(F.linear, call, lambda x, weight, bias: F.linear(x, weight) + bias).verdict in verdicts


def test_a_product_of_whole_numbers_too_large_for_float32_is_rounding():
    call = sb.Call((torch.randint(256, (4, 4000)).float(), torch.randint(256, (5, 4000)).float()))
    assert against(F.linear, call, lambda x, weight: linear_in_lanes(x, weight, 1)).verdict == "rounding"


def smooth_pictures(channels):
    return F.interpolate(2 + 0.2 * torch.randn(2, channels, 3, 3), size=24, mode="bicubic")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "size", "pattern"),
    [(3, 11, torch.linspace(-1, 1, 11)[:, None]), (64, 3, torch.linspace(-1, 1, 64)[:, None, None])],
    ids=["edges", "colours"],
)
def test_filters_that_cancel_on_smooth_pictures_are_rounding(channels, size, pattern, channels_last):
    weight = pattern * near_one(8, channels, size, size)

    def tap_by_tap(x):
        terms = x.unfold(2, size, 1).unfold(3, size, 1).movedim(1, 3)[:, None] * weight[:, None, None]
        return in_one_line((terms.movedim(4, -1) if channels_last else terms).flatten(4))[..., -1]

    assert against(lambda x: F.conv2d(x, weight), smooth_pictures(channels), tap_by_tap).verdict in SOUND


def test_a_transposed_convolution_that_adds_in_float16_is_rounding():
    weight = (torch.linspace(-1, 1, 16)[:, None] * near_one(3, 8, 16, 16)).half()
    result = sb.compare(lambda x: F.conv_transpose2d(x, weight), smooth_pictures(3).half(), ["eager", "eager"])
    assert result.verdict == "identical"


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.sum(1, keepdim=True),
        lambda x: F.avg_pool1d(x, 2048) * 2048,
        lambda x: torch.zeros(len(x), 1).index_add(1, torch.zeros(2048, dtype=torch.long), x),
    ],
    ids=["sum", "pool", "scatter"],
)
def test_other_sums_whose_large_partial_sums_cancel_are_rounding(model):
    assert against(model, halves(2048) * near_one(32, 2048), lambda x: in_one_line(x)[:, -1:]).verdict in SOUND


@pytest.mark.parametrize(
    "use",
    [lambda sums: sums[:, -1], lambda sums: (sums * math.tau).sin(), lambda sums: sums[:, 60:] - sums[:, :-60]],
    ids=["end", "phase", "windows"],
)
def test_a_running_sum_of_repeated_steps_is_rounding(use):
    steps = (0.01 + torch.rand(2, 40) / 1000).repeat_interleave(400, 1)
    assert against(lambda x: use(x.cumsum(1)), steps, lambda x: use(in_one_line(x))).verdict == "rounding"


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.linear(x.flatten(1), x.flatten(1).flip(1)),
        lambda x: F.conv2d(x, x[:, :, :7, :7].flip(3)),
        lambda x: x.sum((1, 3)),
        lambda x: x.flatten(1).cumsum(1),
        lambda x: F.avg_pool2d(x, 8),
    ],
    ids=["linear", "convolution", "sum", "cumsum", "pool"],
)
def test_an_error_of_a_few_parts_in_100_000_is_a_fault(model):
    result = against(model, torch.randn(8, 3, 16, 16), lambda x: model(x) * 1.00002)
    assert faults(result) == [("served", "values")]


def test_a_product_with_a_sparse_matrix_is_judged(x):
    links = torch.randn(64, 64) * (torch.rand(64, 64) < 0.3)
    sparse = links.to_sparse()
    assert against(lambda x: (sparse @ x.T).T, x, lambda x: x @ links.T).verdict in SOUND
    assert faults(against(lambda x: (sparse @ x.T).T, x, lambda x: x @ links.T * 1.0001)) == [("served", "values")]
