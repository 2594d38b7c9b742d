"""The `int16` kernel: the same integers as `portable`, from compiled loops, for plain tensors on a CPU."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from samebits import progress
from samebits.defences.arithmetic import PRODUCT_FLOOR, formulas, loops
from samebits.defences.arithmetic.shapes import Axes

_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
_THREAD_WORK = 2**16
"""Below this many elements, waking another thread costs more than it saves."""
# One of Numba's thread pools aborts the process if two Python threads use it at once.
_POOL = threading.Lock()


def _start_pool() -> None:
    """Numba shares OpenMP with PyTorch, and sets its thread count as it starts."""
    before = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)


_start_pool()


def _launcher(loop: loops.Loop) -> Callable[[int, Any], None]:
    register_jitable(error_model="numpy")(loop)

    def entry(parts: int, job: Any) -> None:
        if parts < 2:
            loop(0, 1, job)
            return
        # A parallel loop cannot capture nested tuples, except inside a list.
        jobs = [job]
        for part in numba.prange(parts):
            loop(np.int64(part), parts, jobs[0])  # type: ignore[arg-type]

    # Numba files its cache under this name, and does not see changes to the functions that an entry calls.
    entry.__qualname__ = f"{loop.__qualname__}_{_SOURCE[:12]}"
    compiled = numba.njit(entry, cache=True, nogil=True, parallel=True)

    def launch(work: int, job: Any) -> None:
        if not compiled.overloads:
            with progress.task("Preparing an exact kernel"):
                compiled.compile((numba.int64, numba.typeof(job)))
        parts = min(torch.get_num_threads(), work // _THREAD_WORK)
        if parts < 2:
            compiled(1, job)
            return
        with _POOL:
            if numba.get_num_threads() != (threads := min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)):
                numba.set_num_threads(threads)
            compiled(parts, job)

    return launch


_totals, _pairwise, _products = map(_launcher, (loops.totals, loops.pairwise, loops.products))
_applier = functools.cache(lambda formula: _launcher(loops.applying(formula)))


def apply(formula: formulas.Formula, values: Tensor) -> Tensor:
    values = values.contiguous()
    result = values.new_empty(values.shape)
    _applier(formula)(4 * values.numel(), (values.data_ptr(), values.numel(), result.data_ptr()))
    return result


def total(rows: Tensor) -> Tensor:
    rows = rows.contiguous()
    result = rows.new_empty((*rows.shape[:-1], 1), dtype=torch.float64)
    _totals(rows.numel(), (rows.data_ptr(), result.numel(), rows.shape[-1], result.data_ptr()))
    return result


def pairwise(left: Tensor, right: Tensor) -> Tensor:
    left, right = left.contiguous(), right.contiguous()
    result = left.new_empty((*left.shape[:-1], right.shape[-2]))
    sizes = math.prod(left.shape[:-2]), *result.shape[-2:], left.shape[-1]
    _pairwise(math.prod(sizes), (left.data_ptr(), right.data_ptr(), *sizes, result.data_ptr()))
    return result


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets


def _layout(shape: tuple[int, ...], strides: tuple[int, ...], *cuts: int) -> list[Any]:
    return [_offsets(shape[start:stop], strides[start:stop]) for start, stop in zip((0, *cuts), cuts, strict=False)]


@functools.lru_cache(128)
def _operand(shape: tuple[int, ...], strides: tuple[int, ...], axes: Axes) -> tuple[Any, ...]:
    summed, end, length = len(shape) - axes.summed, len(shape), 1
    while end > summed and (strides[end - 1] == length or shape[end - 1] == 1):
        end, length = end - 1, length * shape[end - 1]
    return *_layout(shape, strides, axes.shared, summed, end), length


def _located(values: Tensor, axes: Axes) -> tuple[Any, ...]:
    return values.data_ptr(), values.dtype == torch.bfloat16, *_operand(values.shape, values.stride(), axes)


@functools.lru_cache(128)
def _result(left: tuple[int, ...], right: tuple[int, ...], axes: Axes) -> tuple[list[int], list[Any]]:
    shape = axes.result(left, right)
    order = axes.order or tuple(range(len(shape)))
    stored = [shape[axis] for axis in order]
    strides = tuple(math.prod(stored[order.index(axis) + 1 :]) for axis in range(len(shape)))
    return stored, _layout(shape, strides, axes.shared, len(left) - axes.summed, len(shape))


def product(left: Tensor, right: Tensor, bias: Tensor | None, axes: Axes, floor: float, least_overlap: int) -> Tensor:
    if torch.float16 in (left.dtype, right.dtype):
        left, right = left.float(), right.float()
    shape, (entries, rows, columns) = _result(left.shape, right.shape, axes)
    result = torch.empty(shape, dtype=torch.float32, device="cpu")
    first, second = _located(left, axes), _located(right, axes)
    bias = None if bias is None else bias.float().contiguous()
    biases, floors = (0, 0 if bias is None else bias.data_ptr()), (PRODUCT_FLOOR, floor)
    if len(rows) < len(columns):
        first, second, rows, columns, biases, floors = second, first, columns, rows, biases[::-1], floors[::-1]
    job = first, second, (result.data_ptr(), entries, rows, columns), biases, floors, least_overlap
    _products(left.numel() * (1 + len(columns) // 16) + right.numel(), job)
    return result
