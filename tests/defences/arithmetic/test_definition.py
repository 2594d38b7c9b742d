import math

import integers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import samebits as sb
from samebits.defences.arithmetic import formulas, native, portable

kernels = pytest.mark.parametrize("kernel", ["int16", "float64"])
ANY = st.floats(width=32)
ORDINARY = st.floats(-4, 4, width=32)


def run(function, *args, kernel="int16"):
    return sb.exact(function, kernel)(*args)


def assert_equal(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


@st.composite
def matrices(draw, count=2):
    terms, values = (
        draw(st.integers(1, 7)),
        draw(st.sampled_from([ANY, ORDINARY, st.floats(-(2**-120), 2**-120, width=32)])),
    )
    return [
        draw(st.lists(st.lists(values, min_size=terms, max_size=terms), min_size=1, max_size=7)) for _ in range(count)
    ]


@kernels
@given(pair=matrices(), bias=ORDINARY)
def test_a_linear_layer_is_the_integer_product(kernel, pair, bias):
    left, right = pair
    found = run(F.linear, torch.tensor(left), torch.tensor(right), torch.full([len(right)], bias), kernel=kernel)
    assert_equal(found, [[integers.product(row, column, bias) for column in right] for row in left])


@kernels
@given(rows=matrices(1))
def test_a_sum_is_the_integer_sum(kernel, rows):
    found = run(lambda x: x.sum(1), torch.tensor(rows[0]), kernel=kernel)
    assert_equal(found, [integers.float32(integers.total(row)) for row in rows[0]])


@kernels
@given(pair=matrices())
def test_a_stacked_product_is_a_sum_of_rounded_products(kernel, pair):
    left, right = pair
    found = run(torch.bmm, torch.tensor([left]), torch.tensor([right]).mT, kernel=kernel)
    terms = [[[integers.float32(a * b) for a, b in zip(row, column, strict=True)] for column in right] for row in left]
    assert_equal(found[0], [[integers.float32(integers.total(each)) for each in row] for row in terms])


@kernels
@pytest.mark.parametrize("terms", [253, 254, 255, 509, 2**17 - 1])
def test_the_largest_digits_overflow_nothing(kernel, terms):
    worst = [1.0, -1.0, 1 - 2**-12, 2**-12 - 1, 1 - 2**-12 - 2**-23, 2**-12 - 1 - 2**-23]
    rows = torch.tensor(worst)[:, None].repeat(1, terms)
    expected = [
        [integers.float32(float(round(a * 2**23) * round(b * 2**23) * terms) / 2**46) for b in worst] for a in worst
    ]
    assert_equal(run(F.linear, rows, rows, kernel=kernel), expected)


def test_a_longer_product_is_refused():
    with pytest.raises(sb.NotExact, match="131,072 terms"):
        run(F.linear, torch.ones(1, 2**17), torch.ones(1, 2**17))


@kernels
def test_a_convolution_is_the_integer_product_of_each_patch(kernel):
    image, weight = torch.randn(1, 3, 6, 6) * torch.randn(6).mul(4).exp(), torch.randn(5, 3, 3, 3)
    patches = F.unfold(image, 3, padding=1)[0].T.tolist()
    found = run(lambda x, w: F.conv2d(x, w, padding=1), image, weight, kernel=kernel)
    assert_equal(
        found[0].flatten(1), [[integers.product(each, row) for each in patches] for row in weight.flatten(1).tolist()]
    )


@kernels
def test_attention_sees_only_the_keys_before_it(kernel):
    query, keys, values = torch.randn(3, 9, 6) * torch.randn(3, 9, 1).mul(2).exp()
    found = run(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), query, keys, values, kernel=kernel)
    assert_equal(
        found,
        [integers.attention(query[t].tolist(), keys[: t + 1].tolist(), values[: t + 1].tolist()) for t in range(9)],
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(3, 700, 400), (101, 301, 67), (300, 4200, 290), (50, 33, 900)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_agree_across_tiles_and_threads(threads, rows, terms, columns, dtype):
    left, right, bias = (
        each.to(dtype) for each in (torch.randn(rows, terms), torch.randn(terms, columns), torch.randn(columns))
    )
    left[1, 2] = math.inf
    found = sb.run(sb.exact(torch.addmm), (bias, left, right), on=f"eager:threads={threads}")
    assert sb.output_hash(found) == sb.output_hash(run(torch.addmm, bias, left, right, kernel="float64"))
    assert found.isnan().any(1).nonzero().tolist() == [[1]]


TRUTHS = {
    "exp": torch.exp, "expm1": torch.expm1, "log": torch.log, "log1p": torch.log1p, "log2": torch.log2,
    "log10": torch.log10, "sqrt": torch.sqrt, "rsqrt": torch.rsqrt, "sigmoid": torch.sigmoid, "tanh": torch.tanh,
    "erf": torch.erf, "sin": torch.sin, "cos": torch.cos, "silu": F.silu, "mish": F.mish, "softplus": F.softplus,
    "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}  # fmt: skip


@pytest.mark.parametrize("name", TRUTHS)
def test_a_formula_is_within_two_ulp_and_the_same_on_both_kernels(name):
    anything = torch.randint(-(2**31), 2**31, [20_000]).int().view(torch.float32)
    x = torch.cat([anything, torch.randn(20_000) * 4, torch.tensor([0, 1, 1 + 2**-23, 1e-45, math.inf, math.nan])])
    found = native.apply(getattr(formulas, name), x)
    torch.testing.assert_close(found, portable.apply(getattr(formulas, name), x), rtol=0, atol=0, equal_nan=True)
    defined = x.abs() <= (2**29 if name in ("sin", "cos") else 3e38)
    floor = {"gelu": 5e-8, "gelu_tanh": 1e-14, "sin": 1e-11, "cos": 1e-11}.get(name, 1e-44)
    truth = TRUTHS[name](x.double()).float()
    torch.testing.assert_close(found[defined], truth[defined], rtol=2**-22, atol=floor, equal_nan=True)


def test_zeros_and_nans_have_one_form():
    odd = torch.tensor([-(2**31), 0x7FC00001, -1], dtype=torch.int32).view(torch.float32)
    assert run(lambda x: x, odd).view(torch.int32).tolist() == [0, 0x7FC00000, 0x7FC00000]
    assert run(lambda x: torch.stack([1 / x, x.rsqrt()]), odd[0]).tolist() == [math.inf, math.inf]
    assert run(lambda x: x.int(), torch.tensor([math.nan, 1e30, -math.inf])).tolist() == [0, 2**31 - 1, -(2**31)]


def test_flushed_subnormals_are_refused():
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(sb.NotExact, match="subnormals"):
            run(torch.exp, torch.ones(1))
    finally:
        torch.set_flush_denormal(False)


@kernels
@pytest.mark.parametrize("additive", [False, True])
def test_a_masked_key_is_absent_even_if_it_is_not_finite(kernel, additive):
    query, keys, values = torch.randn(3, 1, 5, 4)
    keys[0, 3], values[0, 3], values[0, 4] = math.nan, math.inf, 1e30
    mask = (torch.arange(5) < 3) & (torch.arange(5) > 0)[:, None]
    given = torch.zeros(5, 5).masked_fill(~mask, -math.inf) if additive else mask
    found = run(F.scaled_dot_product_attention, query, keys, values, given, kernel=kernel)
    alone = run(F.scaled_dot_product_attention, query, keys[:, :3], values[:, :3], kernel=kernel)
    assert torch.equal(found[:, 1:], alone[:, 1:]) and not found[:, 0].any()
