"""One plausible backend, simulated: each operator's exact result, moved as far as an honest kernel might move it.

This is Monte Carlo arithmetic. Results are rounded to the program's own dtype, so an operator that only moves
data, or whose result is exact, adds nothing. docs/verdicts.md gives the model.
"""

import math
import random
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits import floats
from samebits.reference.widening import PRODUCTS, Operation, Widening, is_float, own_type

_CORRECTLY_ROUNDED = {"add", "sub", "rsub", "mul", "div", "sqrt", "reciprocal", "_to_copy", "copy"}
_SUMS = {"sum", "nansum", "mean", "cumsum"}
# These round along the way, even where their true result happens to fit the dtype.
_STEPWISE = (
    *_SUMS,
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm", "var", "std"),
    *("avg_pool", "_adaptive_avg_pool", "addcmul", "addcdiv", "lerp", "remainder", "fmod"),
)
_SCATTERED = ("index_add", "index_put", "index_reduce", "scatter_add", "scatter_reduce", "_embedding_bag", "bincount")
_ALONG_AXIS = {"_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "logcumsumexp"}
# Vector libraries compute these to an absolute error, which is many ULP where the result is near zero.
_ABSOLUTE = {"sigmoid", "tanh", "erf", "sin", "cos", "elu", "celu", "selu", "softplus", "_log_softmax", "logsumexp"}
_ABSOLUTE_TIMES_INPUT = {"gelu", "silu", "mish"}
_SELECTING = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
_STORED = 0.29
"""Standard deviation, in epsilons, of a value moved evenly within half an epsilon either way."""
_STRETCH = 2**20


@cache
def _pool(device: torch.device) -> Tensor:
    """Drawing fresh numbers for every operator would take longer than the operators do."""
    pool = torch.empty(2 * _STRETCH, dtype=torch.float64, device="cpu")
    return pool.uniform_(-math.sqrt(3), math.sqrt(3), generator=torch.Generator().manual_seed(0)).to(device)


class Rounding(Widening):
    def __init__(self, working: torch.dtype, seed: int, gain: float = 1.0, coarsest: float = 0.0) -> None:
        """A negative `gain` mirrors the run with the same seed. `coarsest` is an epsilon that kernels use inside."""
        super().__init__(working)
        self._random = random.Random(seed)
        self._gain, self._coarsest = gain, coarsest

    def _draws(self, like: Tensor) -> Tensor:
        """Uniform, with standard deviation 1: stretches of the pool, each from a random place."""
        pool, count = _pool(like.device), like.numel()
        lengths = [_STRETCH] * (count // _STRETCH) + [count % _STRETCH]
        stretches = [pool.narrow(0, self._random.randrange(_STRETCH), length) for length in lengths]
        return (torch.cat(stretches) if stretches[1:] else stretches[0]).view(like.shape)

    def _noise(self, like: Tensor) -> Tensor:
        return self._draws(like) * self._gain

    def _shaken(self, values: Tensor, size: float) -> Tensor:
        return torch.addcmul(values, values, self._draws(values), value=size * self._gain)

    def compute(self, operation: Operation, values: list[Any], dtype: torch.dtype) -> list[Any]:
        stored = _STORED * max(floats.epsilon(dtype), self._coarsest)
        # Half-precision kernels compute in float32. In float64, this run's own rounding must not drown the noise.
        inner = 2 * floats.epsilon(dtype) if dtype.to_real() == torch.float64 else floats.epsilon(torch.float32)
        if operation.name in PRODUCTS:
            return self._product(operation, values, stored, inner)
        exact = operation.run(values)
        if self._selects(operation, exact):
            return self._select(operation, values)
        simple = operation.name in _CORRECTLY_ROUNDED and "alpha" not in operation.kwargs
        stepwise = operation.name.startswith(_STEPWISE) and not _counts(values[0])
        constants = [at for at, each in enumerate(values) if operation.pointwise and _is_rounded(each, dtype)]
        inexact = []
        # One inexact element settles it for any operator but a simple one, and the first few nearly always have one.
        if not (constants or stepwise or (not simple and any(_starts_inexact(each, dtype) for each in exact))):
            inexact = [_inexact(each, dtype) if is_float(each) else torch.tensor(False) for each in exact]
            if not any(mask.any() for mask in inexact):
                return exact
        moved = self._move(operation, values, exact, constants, simple, stored, inner)
        if simple and inexact:
            moved = [torch.where(mask, new, old) for old, new, mask in zip(exact, moved, inexact, strict=True)]
        return [_within_range(new, old, dtype) if is_float(new) else new for old, new in zip(exact, moved, strict=True)]

    def _product(self, operation: Operation, values: list[Any], stored: float, inner: float) -> list[Any]:
        """Noise on the data's side gives each sum an error in proportion to the norm of its terms."""
        operands = operation.floats
        if not operands or all(_counts(values[place]) for place in operands):
            return operation.run(values)
        data = int(operation.name.startswith(("add", "badd")))
        terms = values[1][0].numel() if operation.name == "convolution" else values[data].shape[-1]
        size = math.hypot(stored, inner * (0.3 + 0.1 * math.sqrt(terms)))
        if (drift := _stagnation(values[data], terms)) > 1:
            drift = min(drift, _stagnation(values[data + 1], terms))
        values = [*values[:data], self._shaken(values[data], size), *values[data + 1 :]]
        return [self._shaken(each, size + inner * drift * (drift > 1)) for each in operation.run(values)]

    def _move(
        self,
        operation: Operation,
        values: list[Any],
        exact: list[Any],
        constants: list[int],
        simple: bool,
        stored: float,
        inner: float,
    ) -> list[Any]:
        """A stable kernel gives nearly the exact result of nearly its inputs."""
        name, values = operation.name, list(values)
        size = math.hypot(stored, inner * (0.3 if simple else _growth(operation, values, exact[0])))
        for place in constants:
            values[place] *= 1 + 2 * stored * math.copysign(self._gain, float(self._noise(torch.empty(()))))
        if not simple:
            for place in operation.floats:
                # Noise on one value that a whole channel shares would add up as no rounding does.
                shared = values[place].numel() < values[operation.floats[0]].numel()
                values[place] = self._shaken(values[place], stored if shared else size)
        results = operation.run(values) if constants or not simple else exact
        if name in _SUMS:
            size += inner * _stagnation(values[0], _length(operation, values, exact[0]))
        results = [self._shaken(each, size) if is_float(each) else each for each in results]
        if (scale := _absolute_error(name, exact[0] if name == "onnx_sum" else values[0])) is not None:
            # The sum under a logarithm is kept in the model's own dtype.
            blurred = results[0] + self._noise(results[0]) * ((max(inner, stored) if "log" in name else inner) * scale)
            results[0] = blurred.abs() if name in ("sigmoid", "softplus") else blurred
        return results

    @staticmethod
    def _selects(operation: Operation, results: list[Any]) -> bool:
        """Whether it returns the position of an element that others may tie with."""
        chooses = (operation.name in _SELECTING and not operation.kwargs.get("stable")) or "max_pool" in operation.name
        return chooses and (len(results) > 1 or operation.name.startswith("arg"))

    def _select(self, operation: Operation, values: list[Any]) -> list[Any]:
        """Break exact ties at random, by less than any dtype can hold."""
        original = values[0]
        if original.is_floating_point():
            jittered = self._shaken(original, 2.0**-48) + self._noise(original) * 1e-300
            return operation.run([jittered, *values[1:]])
        results = operation.run([original + self._noise(original) / 64, *values[1:]])
        return [each.round().to(original.dtype) if is_float(each) else each for each in results]


def _counts(values: Any) -> bool:
    """Whole numbers, whose sums are exact."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        return not is_float(values)
    if not values.numel() or float(values[(0,) * values.ndim]) % 1:
        return not values.numel()
    return bool((values == values.round()).all() and values.abs().sum() < 2**24)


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
    if not moved.is_complex() and moved.numel() and all(each.abs() <= limit for each in moved.aminmax()):
        return moved
    return torch.where((moved.abs() <= limit) | (exact.abs() > limit), moved, exact)


def _length(operation: Operation, values: list[Any], result: Tensor) -> float:
    """How many terms go into one element of the result."""
    data = values[0]
    if operation.name.startswith(_SCATTERED):
        indices = [each for each in values if isinstance(each, Tensor) and each.dtype in (torch.int32, torch.int64)]
        if not indices or not indices[0].numel():
            return 1
        if "embedding_bag" in operation.name:
            return indices[0].numel() / max(1, len(result))
        return int(indices[0].unique(return_counts=True)[1].max())
    if operation.pointwise or not isinstance(data, Tensor) or not data.ndim:
        return 1
    if operation.name in _ALONG_AXIS:
        return int(data.shape[operation.args[1]])
    if operation.name == "native_layer_norm":
        return math.prod(operation.args[1])
    if operation.name == "native_group_norm":
        return int(data.numel() / max(1, len(data)) / operation.args[6])
    if operation.name == "native_batch_norm" and operation.args[5]:
        return data.numel() / data.shape[1]
    return max(1, data.numel() / max(1, result.numel()))


def _growth(operation: Operation, values: list[Any], result: Tensor) -> float:
    """An honest kernel's error in epsilons. A sum may run in one line, where it grows as the root of the length."""
    return 0.85 + 0.15 * math.sqrt(_length(operation, values, result))


def _absolute_error(name: str, data: Tensor) -> Tensor | float | None:
    """In epsilons, the part of an operator's error that does not shrink with its result."""
    if name in _ABSOLUTE:
        return 1.0
    if name in _ABSOLUTE_TIMES_INPUT:
        return data.abs().clamp(max=8)
    if name == "onnx_sum":
        return 4 * data.nan_to_num(0, 0, 0).square().mean().sqrt()
    if name.startswith(("upsample", "_upsample", "grid_sampler")):
        # Coordinates are rounded, and their error grows with the image.
        typical = data.nan_to_num(0, 0, 0).square().mean(tuple(range(2, data.ndim)), keepdim=True).sqrt()
        return typical * max(data.shape[2:]) / 2
    return None


def _stagnation(terms: Tensor, length: float) -> float:
    """Nearly equal terms all round the same way, so their error grows as the length itself."""
    if length < 64 or not terms.is_floating_point():
        return 0.0
    mean = float(terms.mean())
    # `std` is several times slower.
    spread = float((terms - mean).norm()) / math.sqrt(max(1, terms.numel() - 1))
    grid = floats.epsilon(torch.float32) * length * abs(mean)
    return length / 16 * min(1.0, grid / spread) ** 2 if spread > 0 else length / 16
