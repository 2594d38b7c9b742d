"""The rounding of Fourier transforms, factorisations, solvers and distances.

Their errors follow the size of a whole row or matrix, so small results and zeros move as far as large ones.
"""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.reference.noise import Noise, typical
from samebits.reference.widening import Operation, is_float

_MATRIX = (-2, -1)
_DATA_ARGUMENTS = {"linalg_lstsq": [0, 1], "ormqr": [2]}
_MOST_POINTS_WITHOUT_PRODUCT = 25


def fourier(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """A transform may be a plain sum of n terms for each frequency."""
    (result,) = operation.run(values)
    axes = tuple(operation.argument("dim"))
    terms = sum(max(values[0].shape[axis], result.shape[axis]) for axis in axes)
    size = noise.size(1 + 0.15 * math.sqrt(terms))
    return [noise.blurred(noise.shaken(result, size), size * typical(result, axes))]


def distances(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """`cdist`. For many points PyTorch takes the root of |x|² + |y|² - 2xy, which cancels for near ones."""
    first, second = values[:2]
    (result,) = operation.run(values)
    size = noise.size(0.85 + 0.15 * math.sqrt(first.shape[-1]))
    mode, many = (
        operation.argument("compute_mode"),
        max(first.shape[-2], second.shape[-2]) > _MOST_POINTS_WITHOUT_PRODUCT,
    )
    if operation.name == "_euclidean_dist" or (operation.argument("p") == 2 and (mode == 1 or (not mode and many))):
        squares = first.square().sum(-1)[..., :, None] + second.square().sum(-1)[..., None, :]
        result = noise.blurred(result.square(), size * squares).abs().sqrt()
    return [result if operation.argument("p") == 0 else noise.shaken(result, size)]


def _size(matrix: Tensor, noise: Noise) -> float:
    return noise.size(0.85 + 0.15 * math.sqrt(max(matrix.shape[-2:])))


def _finished(results: list[Any], size: float, noise: Noise) -> list[Any]:
    return [noise.shaken(result, size) if is_float(result) else result for result in results]


def _through_factors(lower: Tensor, upper: Tensor) -> Tensor:
    """The size of the terms that elimination subtracts from each entry."""
    return (lower.abs().square() @ upper.abs().square()).sqrt().nan_to_num(0, 0, 0)


def _through_lu(matrix: Tensor) -> Tensor:
    permutation, lower, upper = torch.linalg.lu(matrix)
    return _through_factors(permutation @ lower, upper)


def eliminate(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """LU, and the solver, inverse and determinant on it: the exact result for a matrix off by a rounding of |L||U|."""
    matrix = values[0]
    size = _size(matrix, noise)
    # A kernel may factorise the transpose, and so take other pivots.
    moved = noise.blurred(matrix, size * torch.maximum(_through_lu(matrix), _through_lu(matrix.mT).mT))
    rest = [noise.shaken(value, size) if is_float(value) else value for value in values[1:]]
    return _finished(operation.run([moved, *rest]), size, noise)


def cholesky(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    matrix, upper = values[0], bool(operation.argument("upper"))
    size = _size(matrix, noise)
    factor = torch.linalg.cholesky_ex(matrix, upper=upper).L
    lower = factor.mT if upper else factor
    moved = noise.blurred(matrix, size * _through_factors(lower, lower.mT))
    # Noise must not stop the simulation by making a nearly singular matrix indefinite.
    failed = torch.linalg.cholesky_ex(moved, upper=upper).info[..., None, None] != 0
    return _finished(operation.run([torch.where(failed, matrix, moved), *values[1:]]), size, noise)


def substitute(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Solvers that are given the factors. Each entry of those errs on its own."""
    size = max(_size(values[place], noise) for place in operation.floats)
    return _finished(operation.run(_finished(values, size, noise)), size, noise)


def _reflected(operation: Operation, values: list[Any], noise: Noise, axes: int | tuple[int, ...]) -> list[Any]:
    """Methods that reflect or rotate spread each entry's error along `axes` of the matrix."""
    size, values = _size(values[0], noise), list(values)
    for place in _DATA_ARGUMENTS.get(operation.name, [0]):
        data = values[place]
        values[place] = noise.blurred(noise.shaken(data, size), size * typical(data, axes if data.ndim > 1 else 0))
    return _finished(operation.run(values), size, noise)


def _iterated(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Iterations towards eigenvalues and singular values end once what is left is a rounding of the largest."""
    matrix = values[0]
    largest = torch.linalg.matrix_norm(matrix.nan_to_num(0, 0, 0), 2, keepdim=True)
    return _reflected(operation, [noise.blurred(matrix, noise.size(1.5) * largest), *values[1:]], noise, _MATRIX)


def _spread(result: Tensor, size: float, noise: Noise) -> Tensor:
    """With the error of each matrix's typical entry on all its entries."""
    return noise.blurred(result, size * typical(result, _MATRIX)) if result.ndim > 1 else result


def matrix_function(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """One right result, by way of reflections, a decomposition or a series."""
    size = 3 * _size(values[0], noise)
    results, count = _reflected(operation, values, noise, _MATRIX), 2 if operation.name == "linalg_polar" else 1
    return [*(_spread(noise.shaken(matrix, size), size, noise) for matrix in results[:count]), *results[count:]]


def _column_signs(vectors: Tensor, count: int, noise: Noise) -> Tensor:
    """(..., 1, count), since the sign of each vector is arbitrary."""
    return noise.signs(vectors[..., :1, :count])


def _basis(vectors: Tensor, signs: Tensor, size: float, noise: Noise) -> Tensor:
    """Columns with these signs. Any further ones only complete the basis, so they are turned at random."""
    count = signs.shape[-1]
    fixed, free = vectors[..., :count] * signs, vectors[..., count:]
    if free.numel():
        turn = torch.linalg.qr(noise.draws(free[..., : free.shape[-1], :])).Q
        free = free @ turn.to(free.dtype) * _column_signs(free, free.shape[-1], noise)
    return torch.empty_like(vectors).copy_(_spread(torch.cat([fixed, free], -1), size, noise))


def eigenvectors(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    size = 2 * _size(values[0], noise)
    eigenvalues, *vectors = _iterated(operation, values, noise)
    if eigenvalues.is_complex():
        # The eigenvalues of a general matrix come in no promised order.
        order = noise.draws(eigenvalues).argsort(descending=noise.gain < 0)
        eigenvalues = eigenvalues.gather(-1, order)
        vectors = [columns.take_along_dim(order[..., None, :], -1) for columns in vectors]
    if vectors and vectors[0].numel():
        vectors = [_basis(vectors[0], _column_signs(vectors[0], eigenvalues.shape[-1], noise), size, noise)]
    return [eigenvalues, *vectors]


def singular_vectors(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    size = 2 * _size(values[0], noise)
    left, singular, right = _iterated(operation, values, noise)
    if not left.numel():
        return [left, singular, right]
    signs = _column_signs(left, singular.shape[-1], noise)
    return [_basis(left, signs, size, noise), singular, _basis(right.mT, signs, size, noise).mT]


def qr(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    orthogonal, triangular = _reflected(operation, values, noise, -2)
    count = min(values[0].shape[-2:])
    signs = _column_signs(triangular, count, noise)
    triangular[..., :count, :] *= signs.mT
    return [_basis(orthogonal, signs, _size(values[0], noise), noise) if orthogonal.numel() else orthogonal, triangular]


def reflectors(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """`geqrf`, whose signs LAPACK's convention fixes."""
    return _reflected(operation, values, noise, -2)


_OPERATORS = {
    fourier: ("_fft_r2c", "_fft_c2r", "_fft_c2c"),
    distances: ("_cdist_forward", "_euclidean_dist"),
    eliminate: (
        *("linalg_lu", "linalg_lu_factor_ex", "_linalg_solve_ex", "linalg_inv_ex"),
        *("_linalg_det", "_linalg_slogdet"),
    ),
    cholesky: ("linalg_cholesky_ex", "cholesky"),
    substitute: (
        *("linalg_solve_triangular", "triangular_solve", "linalg_lu_solve", "linalg_ldl_solve"),
        *("cholesky_solve", "cholesky_inverse"),
    ),
    matrix_function: (
        *("linalg_pinv", "linalg_lstsq", "linalg_matrix_exp", "linalg_matrix_sqrth"),
        *("linalg_householder_product", "ormqr", "linalg_polar"),
    ),
    eigenvectors: ("_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals"),
    singular_vectors: ("_linalg_svd",),
    qr: ("linalg_qr",),
    reflectors: ("geqrf",),
}
MODELS = {name: model for model, names in _OPERATORS.items() for name in names}
