import pytest
import torch
from helpers import needs
from torch import nn
from torch.nn import functional as F

import samebits as sb


def features(kind, rows=40, terms=24, outputs=37):
    """Inputs and weights, some of whose columns are far from the others in size."""
    x, weight = torch.randn(rows, terms), torch.randn(outputs, terms)
    sizes = {"huge": [1.7e9], "tiny": [1e-12], "both": [1.7e18, 1e-9], "modest": [3e3]}.get(kind, [1.7e9])
    for column, size in enumerate(sizes):
        x[:, column] *= size
        weight[:, column] /= size
    if kind == "unused":
        weight[:, 0] = 0
    if kind == "used by one output":
        weight[:, 0] = torch.arange(outputs) == 3
    if kind == "in some rows":
        x[::2, 0] = 0
    return x, weight


KINDS = ["huge", "tiny", "both", "modest", "unused", "used by one output", "in some rows"]
PRODUCTS = {
    "linear": F.linear,
    "few outputs": lambda x, weight: F.linear(x, weight[:4], weight[:4, -1]),
    "weight on the left": lambda x, weight: (weight @ x.T).T,
    "convolution": lambda x, weight: F.conv1d(x[..., None].repeat(1, 1, 3), weight[..., None].repeat(1, 1, 2)),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_feature_erases_another(kind, product):
    (x, weight), function = features(kind), PRODUCTS[product]
    found = sb.exact(function)(x, weight)
    error = (found - function(x.double(), weight.double())).abs()
    assert (error < 4e-6 * function(x.abs(), weight.abs())).all()
    assert torch.equal(found, sb.exact(function, "float64")(x, weight))
    assert torch.equal(found[5:6], sb.exact(function)(x[5:6], weight))


@pytest.mark.parametrize("terms", [3, 64, 65, 700])
def test_the_kernels_choose_alike_near_the_least_overlap(terms):
    x, weight = torch.randn(99, terms), torch.randn(70, terms)
    x[:, 0], weight[:, 0] = terms * torch.logspace(0, 1.5, 99), 0
    found = sb.exact(F.linear)(x, weight)
    assert torch.equal(found, sb.exact(F.linear, "float64")(x, weight))
    assert torch.equal(found[:, :3], sb.exact(F.linear)(x, weight[:3]))
    assert torch.equal(found, sb.exact(F.linear)(F.pad(x, (9, 70)), F.pad(weight, (9, 70))))
    assert 0 < (found != sb.exact(F.linear, version=1)(x, weight)).float().mean() < 0.9


def test_attention_keeps_small_features_of_keys_and_values():
    query, keys = features("huge", 9, 8, 9)
    values = torch.randn(9, 8) * torch.tensor([1e9, *[1] * 7])
    found = sb.exact(F.scaled_dot_product_attention)(query, keys, values)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(query, keys, values), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["openblas", "inductor", needs("onnxruntime")])
def test_other_backends_keep_the_bits(backend):
    (x, weight), model = features("both"), nn.Linear(24, 37)
    model.weight.data = weight
    assert sb.compare(sb.exact(model), x, ["eager", backend]).verdict == "identical"
