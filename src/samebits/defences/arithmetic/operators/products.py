"""Matrix products."""

import math
import string
from typing import Any

import torch
from torch import Tensor

from samebits.defences.arithmetic import kernels
from samebits.defences.arithmetic.operators.elementwise import add, mul
from samebits.defences.arithmetic.operators.reductions import total
from samebits.defences.arithmetic.operators.table import RULES, rule
from samebits.errors import NotExact


@rule()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = kernels.product(input if input.ndim > 1 else input[None], weight, bias).to(input.dtype)
    return rows if input.ndim > 1 else rows[0]


@rule("matmul", "linalg_matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """A single matrix on the right is a weight. In a stack, either axis may hold tokens, so it gets no scale."""
    if other.ndim <= 2:
        return linear(input, other.T) if other.ndim == 2 else linear(input, other[None])[..., 0]
    if input.ndim == 1:
        return matmul(input[None], other)[..., 0, :]
    if input.shape[-1] != other.shape[-2]:
        raise RuntimeError(f"shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied")
    stack = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    return kernels.pairwise(input.expand(*stack, -1, -1), other.mT.expand(*stack, -1, -1)).to(input.dtype)


def _added(input: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Any:
    if second.ndim == 2 and input.shape == second.shape[1:] and beta == alpha == 1:
        return linear(first, second.T, input)
    scaled = mul(matmul(first, second), alpha)
    return add(scaled, input, alpha=beta) if beta else scaled


@rule()
def einsum(equation: str, *operands: Any) -> Tensor:
    """From left to right, each product summed over the letters that nothing later needs."""
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    spare = "".join(each for each in string.ascii_letters if each not in equation)
    extra = [
        each.ndim - len(letters) + 3 if "..." in letters else 0
        for letters, each in zip(given.split(","), operands, strict=True)
    ]
    terms = [
        letters.replace("...", spare[len(spare) - count :])
        for letters, count in zip(given.split(","), extra, strict=True)
    ]
    if any(len(set(letters)) < len(letters) for letters in terms):
        raise NotExact("it covers no diagonal")
    wanted = (
        wanted
        if arrow
        else "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    )
    wanted = wanted.replace("...", spare[len(spare) - max(extra) :])
    letters, result = terms[0], operands[0]
    for place in range(1, len(terms)):
        needed = wanted + "".join(terms[place + 1 :])
        letters, result = _contract(letters, result, terms[place], operands[place], needed)
    left_over = [axis for axis, each in enumerate(letters) if each not in wanted]
    result = total(result, left_over) if left_over else result
    letters = "".join(each for each in letters if each in wanted)
    return result.permute([letters.index(each) for each in wanted])


def _contract(first: str, left: Tensor, second: str, right: Tensor, needed: str) -> tuple[str, Tensor]:
    sizes = {each: size for each, size in zip(first + second, (*left.shape, *right.shape), strict=True) if size != 1}
    shared = [each for each in first if each in second and each in needed]
    summed = [each for each in first if each in second and each not in needed]
    rows, columns = [each for each in first if each not in second], [each for each in second if each not in first]

    def arranged(letters: str, values: Tensor, own: list[str]) -> Tensor:
        groups = shared, own, summed
        values = values.permute([letters.index(each) for group in groups for each in group])
        values = values.expand([sizes.get(each, 1) for group in groups for each in group])
        return values.reshape([math.prod(sizes.get(each, 1) for each in group) for group in groups])

    result, kept = matmul(arranged(first, left, rows), arranged(second, right, columns).mT), shared + rows + columns
    return "".join(kept), result.reshape([sizes.get(each, 1) for each in kept])


RULES.update(
    rmatmul=lambda input, other: matmul(other, input),
    mm=lambda input, mat2: matmul(input, mat2),
    bmm=lambda input, mat2: matmul(input, mat2),
    mv=lambda input, vec: matmul(input, vec),
    dot=lambda input, tensor: matmul(input, tensor),
    addmm=lambda input, mat1, mat2, *, beta=1, alpha=1: _added(input, mat1, mat2, beta, alpha),
    baddbmm=lambda input, batch1, batch2, *, beta=1, alpha=1: _added(input, batch1, batch2, beta, alpha),
)
