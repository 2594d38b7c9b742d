import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits import floats
from samebits.results import Rate


@given(st.floats(-(2.0**100), 2.0**100, width=32), st.integers(0, 40))
def test_ulp_distance_counts_the_floats_between(start, steps):
    end = np.float32(start)
    for _ in range(steps):
        end = np.nextafter(end, np.float32(np.inf))
    assert floats.ulp_distance(torch.tensor([start]), torch.tensor([end])).item() == steps


def test_ulp_distance_does_not_overflow_across_zero():
    huge = torch.tensor([1e308], dtype=torch.float64)
    assert floats.ulp_distance(huge, -huge).item() > 2**63


def test_nans_and_equal_infinities_agree():
    first = torch.tensor([torch.nan, torch.inf, torch.inf, torch.nan, 1])
    second = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 3])
    assert floats.distance(first, second).tolist() == [0, 0, torch.inf, torch.inf, 2]


def test_the_two_zeros_are_not_the_same_bits():
    assert not floats.same_bits(torch.tensor(0.0), torch.tensor(-0.0))


def test_input_spacing_is_one_ulp_with_a_floor_at_zero():
    spacing = floats.input_spacing(torch.tensor([[1.0, 0.75, 0.0], [0.0, 0.0, 0.0]]))
    assert spacing.tolist() == [[2.0**-23, 2.0**-24, 2.0**-31], [2.0**-31] * 3]


def test_intervals_are_clopper_pearson():
    assert Rate.of(0, 10).high == pytest.approx(1 - 0.025**0.1)
    assert (Rate.of(5, 10).low, Rate.of(5, 10).high) == pytest.approx((0.187086, 0.812914), abs=1e-6)
