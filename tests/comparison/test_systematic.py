"""An error that each sample's rounding hides is a fault if it points the same way in all of them."""

import copy

import pytest
import torch
from helpers import against
from torch import nn


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return x + super().forward(x)


@pytest.fixture
def deep():
    return nn.Sequential(*(Block() for _ in range(6)), nn.LayerNorm(32), nn.Linear(32, 10)).eval()


@pytest.mark.parametrize("batch", [24, 1])
@pytest.mark.parametrize(
    ("spoil", "words"), [(lambda y: y + 0.012, "in the same direction"), (lambda y: y * 1.01, "too large")]
)
def test_a_small_offset_or_gain_shows_across_samples(deep, batch, spoil, words):
    deep, inputs = deep.bfloat16(), torch.randn(24, 32).bfloat16()
    assert against(deep, inputs[:3], lambda x: spoil(deep(x))).verdict == "rounding"
    (fault,) = against(deep, list(inputs.split(batch)), lambda x: spoil(deep(x))).faults
    assert (fault.side, fault.kind, words in fault.message) == ("served", "values", True)


@pytest.mark.parametrize("variety", [1, 0.01, 0])
def test_weights_that_were_rounded_another_way_are_rounding(variety):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    nn.init.uniform_(model.eval()[1].weight, 0.5, 2)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*model[:2]), *copy.deepcopy(model[2:])).bfloat16()
    images = torch.rand(1, 3, 16, 16) + variety * torch.rand(32, 3, 16, 16)
    result = against(model, images, lambda x: folded(x.bfloat16()), dtype="bf16")
    assert result.verdict == "rounding", str(result)
