"""What float16 cannot hold is a fault where it harms the outputs, although the reference is cast as well."""

import pytest
import torch
from helpers import against, faults
from torch import nn

import samebits as sb

HALF = ["eager", "eager:dtype=f16"]


def linear(weight):
    layer = nn.Linear(4, 2)
    layer.weight.data[0, 0] = weight
    return layer


@pytest.mark.parametrize(
    ("build", "first", "cause"),
    [
        (lambda: linear(0.01), 1e5, "input 0 holds 1e+05"),
        (lambda: nn.Sequential(linear(1e-5), nn.Tanh()), 7e4, "input 0 holds 7e+04"),
        (lambda: linear(2e5), 1e-3, "weight weight holds 2e+05"),
        (lambda: linear(300), 400, "the output is too large"),
        (lambda: linear(-300), 400, "the output is too large"),
        (lambda: lambda x: x * x / 1000, 400, "a result of mul reaches 1.6e+05"),
        (lambda: lambda x: x * x.square().mean(1, keepdim=True).rsqrt(), 400, "a result of pow reaches 1.6e+05"),
    ],
)
def test_an_overflow_is_a_fault_that_names_it(build, first, cause):
    result = sb.compare(build(), torch.randn(6, 4).index_fill(1, torch.tensor([0]), first), HALF)
    assert faults(result) == [("eager:dtype=f16", "nonfinite")]
    assert cause in result.faults[0].message


class Masked(nn.Module):
    def __init__(self, fill, finish):
        super().__init__()
        self.register_buffer("mask", torch.full((6, 6), fill).triu(1))
        self.finish = finish

    def forward(self, x):
        return self.finish(x + self.mask)


@pytest.mark.parametrize(
    ("fill", "finish"),
    [
        (torch.finfo().min, lambda x: x.softmax(-1)),
        (-1e9, lambda x: x.softmax(-1)),
        (0.0, lambda x: (x * 30 + torch.full_like(x, torch.finfo(x.dtype).min).triu(1) * 2).softmax(-1)),
    ],
)
def test_a_mask_may_become_minus_infinity(fill, finish):
    result = sb.compare(Masked(fill, finish), torch.randn(3, 6, 6), HALF)
    assert result.verdict == "rounding", str(result)


def test_minus_infinity_that_reaches_an_output_is_a_fault():
    result = sb.compare(Masked(torch.finfo().min, lambda x: x), torch.randn(3, 6, 6), HALF)
    assert faults(result) == [("eager:dtype=f16", "nonfinite")]


def test_a_backend_that_keeps_the_large_value_wider_is_right():
    model, inputs = linear(0.01), torch.randn(6, 4).index_fill(1, torch.tensor([0]), 1e5)
    assert against(model, inputs, lambda x: model(x).half(), dtype="f16").verdict == "rounding"
    assert faults(against(model, inputs, lambda x: -model(x).half(), dtype="f16")) == [("served", "values")]
