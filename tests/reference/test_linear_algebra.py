"""Transforms, factorisations and distances: every right result passes, and a wrong one does not."""

import numpy as np
import pytest
import torch
from helpers import against, faults
from torch import linalg

import samebits as sb

SOUND = ("identical", "rounding")
VECTORS = {
    "eigh": lambda x: linalg.eigh(x.mT @ x).eigenvectors,
    "svd": lambda x: linalg.svd(x, full_matrices=False).U,
    "qr": lambda x: linalg.qr(x).Q,
    "projection": lambda x: x @ linalg.eigh(x.mT @ x).eigenvectors,
}
ONE_RESULT = {
    "rfft": lambda x: torch.fft.rfft(x.flatten(1)),
    "fft2": lambda x: torch.fft.fft2(x + 5),
    "inverse": lambda x: linalg.inv(x[:, :12]),
    "solve": lambda x: linalg.solve(x[:, :12] * torch.logspace(-3, 3, 12), x[:, 12:24]),
    "cholesky": lambda x: linalg.cholesky(x.mT @ x),
    "lu": lambda x: linalg.lu(x).U,
    "log determinant": lambda x: linalg.slogdet(x[:, :12]).logabsdet,
    "pseudoinverse": linalg.pinv,
    "least squares": lambda x: linalg.lstsq(x[..., :8], x[..., 8:], driver="gels").solution,
    "singular values": linalg.svdvals,
    "exponential": lambda x: linalg.matrix_exp(x[:, :12] / 3),
    "cdist": lambda x: torch.cdist(x, x),
}


@pytest.fixture
def matrices():
    return torch.randn(3, 30, 12)


@pytest.mark.parametrize("name", ONE_RESULT)
def test_eager_is_sound_and_a_small_error_is_a_fault(name, matrices):
    model = ONE_RESULT[name]
    assert faults(against(model, matrices, lambda x: model(x) * 1.002)) == [("served", "values")]


def test_a_fourier_transform_by_a_matrix_product_is_rounding():
    basis = torch.from_numpy(np.exp(-2j * np.pi * np.outer(np.arange(400), np.arange(201)) / 400)).cfloat()
    tones = torch.sin(torch.arange(400) * torch.rand(4, 1))
    assert against(lambda x: torch.fft.rfft(x), tones, lambda x: x.cfloat() @ basis).verdict == "rounding"


@pytest.mark.parametrize("name", VECTORS)
def test_whole_vectors_may_have_either_sign(name, matrices):
    model, signs = VECTORS[name], torch.randn(12).sign()
    assert against(model, matrices, lambda x: model(x) * signs).verdict in SOUND


@pytest.mark.parametrize("name", ["eigh", "qr"])
@pytest.mark.parametrize(
    "spoil", [lambda right: right * -1.01, torch.abs, lambda right: right.flip(-1)], ids=["large", "abs", "order"]
)
def test_wrong_vectors_are_a_fault(name, spoil, matrices):
    model = VECTORS[name]
    assert faults(against(model, matrices, lambda x: spoil(model(x)))) == [("served", "values")]


@pytest.mark.parametrize(("right_sign", "found"), [(-1, []), (1, [("served", "values")])])
def test_left_and_right_singular_vectors_change_sign_together(right_sign, found, matrices):
    def served(x):
        left, singular, right = linalg.svd(x, full_matrices=False)
        return -left, singular, right * right_sign

    assert faults(against(lambda x: tuple(linalg.svd(x, full_matrices=False)), matrices, served)) == found


def test_the_eigenvalues_of_a_general_matrix_may_come_in_any_order():
    result = against(lambda x: linalg.eigvals(x), torch.randn(4, 5, 5), lambda x: linalg.eigvals(x).flip(-1))
    assert result.verdict == "rounding"


def test_noise_does_not_stop_the_factorisation_of_a_nearly_singular_matrix():
    nearly_singular = torch.tensor([[[1, 1], [1, 1 + 2.0**-22]]])
    assert sb.compare(lambda x: linalg.cholesky(x), nearly_singular, ["eager", "eager"]).verdict == "identical"


def test_the_pseudoinverse_of_a_singular_matrix_keeps_the_cutoff_of_its_dtype(matrices):
    def model(x):
        return linalg.pinv(x[..., :4] @ x[..., 4:8].mT)

    assert faults(against(model, matrices, lambda x: model(x) * 1.01)) == [("served", "values")]
