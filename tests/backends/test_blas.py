import pytest
import torch
import torch.nn.functional as F
from helpers import MISSING, needs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import samebits as sb

LIBRARIES = [needs(name) for name in ("mkl", "openblas", "blis", "eigen", "accelerate", "cublas")]
FILES = {"mkl": "libtorch_cpu", "accelerate": "libBLAS"}
SIZE = st.integers(1, 9)


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_library_proves_that_it_served_the_calls(library, mlp, x):
    result = sb.compare(mlp, x, ["eager", library])
    evidence = result.sides[1].evidence
    assert result.ok
    assert evidence.work == "4 matrix products served"
    assert FILES.get(library, library) in evidence.details["file"].rpartition("/")[2]


def products(a, b, bias):
    stack = torch.stack([a, -a]), torch.stack([b, b])
    return [
        a @ b,
        a.T.contiguous().T @ b.T.contiguous().T,
        torch.cat([a, a], 1)[:, ::2] @ b,
        a[:1].expand_as(a) @ b,
        torch.addmm(bias, a, b, beta=2, alpha=3),
        torch.addmm(bias * torch.nan, a, b, beta=0),
        torch.baddbmm(bias, *stack),
        torch.bmm(*stack),
        torch.addmv(a[:, 0], a, b[:, 0]),
        a @ b[:, 0],
        a[0] @ b[:, 0],
    ]


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=15)
@given(SIZE, SIZE, SIZE, st.sampled_from([torch.float32, torch.float64]))
def test_every_product_and_layout_is_exact_on_small_integers(library, m, k, n, dtype):
    args = tuple(torch.randint(-9, 9, shape).to(dtype) for shape in ((m, k), (k, n), (n,)))
    torch.testing.assert_close(sb.run(products, args, library), products(*args), rtol=0, atol=0)


@pytest.mark.parametrize("library", [needs("mkl")])
@pytest.mark.parametrize("rows", [1, 5, 64])
def test_mkl_is_called_as_pytorch_calls_it(library, classifier, images, rows):
    assert sb.compare(classifier, images[:rows] / 255, ["eager", library]).verdict == "identical"


@pytest.mark.skipif(any(MISSING[name] for name in ("mkl", "blis", "eigen")), reason="needs MKL, BLIS and Eigen")
def test_the_libraries_stay_apart_in_one_process(classifier, images):
    # Two libraries may add in the same order at one batch size, as MKL 2026 and BLIS do for one image.
    outputs = {
        tuple(sb.run(classifier, images[:rows] / 255, on).numpy().tobytes() for rows in (1, 16))
        for on in ("mkl", "openblas", "blis", "eigen")
    }
    assert len(outputs) == 4


def test_a_library_can_be_named_by_its_path(mlp, x):
    path = sb.compare(mlp, x, ["eager", "openblas"]).sides[1].evidence.details["file"]
    assert sb.compare(mlp, x, ["openblas", f"blas:path={path}"]).verdict == "identical"
    with pytest.raises(sb.UsageError, match="Cannot load"):
        sb.run(mlp, x, f"blas:path={__file__}")


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), [(6, 4, 9, 8), (6, 2, 3, 2), (6,)]),
        (lambda x, w, b: F.conv1d(x, w, b, 2, 1), [(6, 4, 9), (6, 4, 3), (6,)]),
    ],
)
def test_convolutions_go_through_the_library_only_on_request(convolve, shapes):
    args = tuple(torch.randint(-9, 9, shape).float() for shape in shapes)
    assert torch.equal(sb.run(convolve, args, "openblas:convs=on"), convolve(*args))
    with pytest.raises(sb.CannotRun, match="add convs=on"):
        sb.run(convolve, args, "openblas")


def test_the_products_inside_an_encoder_layer_are_routed():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    assert sb.compare(layer, torch.randn(2, 6, 32), ["mkl", "openblas"]).verdict == "rounding"
