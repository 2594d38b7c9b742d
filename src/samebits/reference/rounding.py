"""One plausible backend, simulated: each operator's exact result, moved as far as an honest kernel might move it.

This is Monte Carlo arithmetic. Results are rounded to the program's own dtype, so an operator that only moves
data, or whose result is exact, adds nothing. docs/reference.md gives the model.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor

from samebits.reference import choosing, linear_algebra, summing
from samebits.reference.noise import Noise, typical
from samebits.reference.widening import PRODUCTS, Operation, Widening, is_float, own_type

_CORRECTLY_ROUNDED = {"add", "sub", "rsub", "mul", "div", "sqrt", "reciprocal", "_to_copy", "copy"}
_AVERAGING = ("avg_pool", "_adaptive_avg_pool")
_LONG = 32
_ADDING = {"index_add", "scatter_add", "trace"}
_TOTALS = ("sum", "mean", "add")
_STEPWISE = (
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm", "var", "std"),
    *(*_AVERAGING, "addcmul", "addcdiv", "lerp", "remainder", "fmod"),
)
_SCATTERED = ("index_add", "index_put", "index_reduce", "scatter_add", "scatter_reduce", "_embedding_bag", "bincount")
_ALONG_AXIS = {"_softmax", "_log_softmax", "_safe_softmax", "cumprod", "logcumsumexp"}
# Vector libraries compute these to an absolute error, which is many ULP where the result is near zero.
_ABSOLUTE = {"sigmoid", "tanh", "erf", "sin", "cos", "elu", "celu", "selu", "softplus", "_log_softmax", "logsumexp"}
_ABSOLUTE_TIMES_INPUT = {"gelu", "silu", "mish"}
_SUMS = {"sum": summing.total, "nansum": summing.total, "mean": summing.total, "cumsum": summing.running_total}
_CHOICES = {"mode": choosing.mode, "_unique2": choosing.unique, "nms": choosing.suppress_overlaps}


class Rounding(Widening):
    def __init__(self, working: torch.dtype, seed: int, gain: float = 1.0, coarsest: float = 0.0) -> None:
        """A negative `gain` mirrors the run with the same seed. `coarsest` is an epsilon that kernels use inside."""
        super().__init__(working)
        self._random = random.Random(seed)
        self._gain, self._coarsest = gain, coarsest

    def compute(self, operation: Operation, values: list[Any], dtype: torch.dtype) -> list[Any]:
        name, data = operation.name, values[0] if values else None
        noise = Noise(self._random, self._gain, dtype, self._coarsest)
        if "sparse" in name or any(map(_is_sparse, values)):
            return _with_sparse(operation, values, noise)
        if not isinstance(data, Tensor) or not data.numel():
            return _any_operator(operation, values, noise)
        if name in PRODUCTS:
            return summing.product(operation, values, noise)
        if choosing.selects(operation):
            return choosing.select(operation, values, noise)
        if name in _SUMS and not summing.are_counts(data):
            return _SUMS[name](operation, values, noise)
        return (_CHOICES.get(name) or linear_algebra.MODELS.get(name) or _any_operator)(operation, values, noise)


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def _with_sparse(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Sparse tensors stay exact, and the dense operands and results beside them carry the noise."""
    if operation.name.startswith(("_to_", "_sparse_coo", "sparse_co")):
        return operation.run(values)
    terms = max((max(value.shape[-2:], default=1) for value in values if _is_sparse(value)), default=1)
    size = noise.size(0.85 + 0.15 * math.sqrt(terms))

    def shaken(parts: list[Any]) -> list[Any]:
        return [noise.shaken(part, size) if is_float(part) and not _is_sparse(part) else part for part in parts]

    return shaken(operation.run(shaken(values)))


def _any_operator(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """Noise for an operator without a model of its own: none where its result is exact."""
    exact, dtype = operation.run(values), noise.dtype
    simple = operation.name in _CORRECTLY_ROUNDED and "alpha" not in operation.kwargs
    stepwise = _is_stepwise(operation, values)
    constants = [place for place, value in enumerate(values) if operation.pointwise and _is_rounded(value, dtype)]
    inexact = []
    # One inexact element settles it for any operator but a simple one, and the first few nearly always have one.
    if not (constants or stepwise or (not simple and any(_starts_inexact(result, dtype) for result in exact))):
        inexact = [_inexact(result, dtype) if is_float(result) else torch.tensor(False) for result in exact]
        if not any(mask.any() for mask in inexact):
            return exact
    moved = _move(operation, values, exact, constants, simple, noise)
    if simple and inexact:
        moved = [torch.where(mask, new, old) for old, new, mask in zip(exact, moved, inexact, strict=True)]
    return [_within_range(new, old, dtype) if is_float(new) else new for old, new in zip(exact, moved, strict=True)]


def _is_stepwise(operation: Operation, values: list[Any]) -> bool:
    """Whether it rounds along the way, even where its true result happens to fit the dtype."""
    if operation.name.startswith(_STEPWISE):
        return not summing.are_counts(values[0])
    adds = operation.name in _ADDING or operation.argument("accumulate") or operation.argument("reduce") in _TOTALS
    return bool(adds) and not all(summing.are_counts(values[place]) for place in operation.floats)


def _move(
    operation: Operation, values: list[Any], exact: list[Any], constants: list[int], simple: bool, noise: Noise
) -> list[Any]:
    """A stable kernel gives nearly the exact result of nearly its inputs."""
    name, values = operation.name, list(values)
    length = 1 if simple else _length(operation, values, exact[0])
    # A sum may run in one line, where its error grows as the root of the length.
    size = noise.size(0.3 if simple else 0.85 + 0.15 * math.sqrt(length))
    for place in constants:
        values[place] *= 1 + 2 * noise.stored * abs(noise.gain) * float(noise.signs(torch.empty(())))
    if not simple:
        for place in operation.floats:
            # Noise on one value that a whole channel shares would add up as no rounding does.
            shared = values[place].numel() < values[operation.floats[0]].numel()
            values[place] = noise.shaken(values[place], noise.stored if shared else size)
            if length >= _LONG and name.startswith((*_SCATTERED, *_AVERAGING)):
                values[place] = summing.as_gathered(values[place], length, noise)
    results = operation.run(values) if constants or not simple else exact
    results = [noise.shaken(result, size) if is_float(result) else result for result in results]
    if (scale := _absolute_error(name, values, exact[0])) is not None:
        # The sum under a logarithm is kept in the model's own dtype.
        blurred = noise.blurred(results[0], scale * (max(noise.inner, noise.stored) if "log" in name else noise.inner))
        results[0] = blurred.abs() if name in ("sigmoid", "softplus") else blurred
    return results


def _inexact(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.to_real() == torch.float64:
        dtype = torch.float32
    return (values != values.to(own_type(values, dtype))) & ~values.isnan()


def _starts_inexact(values: Any, dtype: torch.dtype) -> bool:
    return is_float(values) and values.is_contiguous() and bool(_inexact(values.view(-1)[:64], dtype).any())


def _is_rounded(value: object, dtype: torch.dtype) -> bool:
    """A Python constant that a kernel must round before it can use it."""
    return isinstance(value, float) and math.isfinite(value) and torch.tensor(value, dtype=dtype).item() != value


def _within_range(moved: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Masks hold the lowest finite float, which noise must not turn into an infinity."""
    limit = torch.finfo(dtype).max
    if not moved.is_complex() and moved.numel() and all(end.abs() <= limit for end in moved.aminmax()):
        return moved
    return torch.where((moved.abs() <= limit) | (exact.abs() > limit), moved, exact)


def _length(operation: Operation, values: list[Any], result: Tensor) -> float:
    """How many terms go into one element of the result."""
    data = values[0]
    if operation.name.startswith(_SCATTERED):
        indices = [part for part in values if isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64)]
        if not indices or not indices[0].numel():
            return 1
        if "embedding_bag" in operation.name:
            return indices[0].numel() / max(1, len(result))
        return int(indices[0].unique(return_counts=True)[1].max())
    if operation.pointwise or not isinstance(data, Tensor) or not data.ndim:
        return 1
    if operation.name in _ALONG_AXIS:
        return int(data.shape[operation.args[1]])
    if operation.name.startswith("avg_pool"):
        window = operation.argument("kernel_size")
        return int(math.prod(window) if len(window) > 1 else window[0] ** int(operation.name[-2]))
    if operation.name == "_pdist_forward":
        return int(data.shape[-1])
    if operation.name == "native_layer_norm":
        return math.prod(operation.args[1])
    if operation.name == "native_group_norm":
        return int(data.numel() / max(1, len(data)) / operation.args[6])
    if operation.name == "native_batch_norm" and operation.args[5]:
        return data.numel() / data.shape[1]
    return max(1, data.numel() / max(1, result.numel()))


def _absolute_error(name: str, values: list[Any], result: Tensor) -> Tensor | float | None:
    """In epsilons, the part of an operator's error that does not shrink with its result."""
    if name in _ABSOLUTE or "linear_cross_entropy" in name:
        return 1.0
    if name in _ABSOLUTE_TIMES_INPUT:
        return values[0].abs().clamp(max=8)  # type: ignore[no-any-return]
    if name == "onnx_sum":
        return 4 * result.nan_to_num(0, 0, 0).square().mean().sqrt()
    if name in ("linspace", "arange"):
        # A value near zero is a sum of the start and many steps.
        return result[0].abs() / 2
    if name.startswith(("upsample", "_upsample", "grid_sampler")):
        # Coordinates are rounded, and their error grows with the image. Cubic weights come from terms that cancel.
        return typical(values[0], tuple(range(2, result.ndim))) * (max(values[0].shape[2:]) / 2 + 3 * ("cubic" in name))  # type: ignore[no-any-return]
    return None
