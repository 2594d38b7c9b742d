"""Load a BLAS beside the others in this process, and call its matrix product."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from samebits import ambient
from samebits.errors import UsageError

DTYPES = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in ("base", "symbol", "address")))


def load(path: str) -> ctypes.CDLL:
    """Every BLAS exports the same names, so each must bind to its own before any that is already loaded."""
    try:
        return ctypes.CDLL(path, os.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0))
    except OSError as error:
        raise UsageError(f"Cannot load {path} ({error}): name a shared library for {sys.platform}.") from None


def text(function: Any, *args: Any) -> str:
    """The result of a C function that returns a string."""
    function.restype = ctypes.c_char_p
    return str(function(*args).decode().strip())


class Library:
    """A BLAS with the Fortran interface."""

    device = torch.device("cpu")
    symbols: tuple[tuple[str, str], ...] = tuple(
        (f"{prefix}sgemm{suffix}", f"{prefix}dgemm{suffix}") for prefix in ("", "scipy_") for suffix in ("_", "_64_")
    )
    """The names that its float32 and float64 products may have."""

    def __init__(
        self,
        handle: ctypes.CDLL,
        version: str,
        threads: tuple[Callable[[], int], Callable[[int], object]] | None = None,
    ) -> None:
        self.version, self._threads = version, threads
        names = next((pair for pair in self.symbols if all(hasattr(handle, name) for name in pair)), None)
        if names is None:
            raise UsageError(f"{version} exports no sgemm_ and dgemm_: name a BLAS with the Fortran interface.")
        self._products = {dtype: handle[name] for dtype, name in zip(DTYPES, names, strict=True)}

    @property
    def file(self) -> str:
        """The file that holds the code behind the product, as the dynamic loader reports it."""
        info = _SymbolInfo()
        ctypes.CDLL(None).dladdr(self._products[torch.float32], ctypes.byref(info))
        return os.path.realpath(os.fsdecode(info.file))

    @property
    def threads(self) -> int | None:
        return max(1, self._threads[0]()) if self._threads else None

    def using_threads(self, count: int | None) -> AbstractContextManager[None]:
        return ambient.setting(*self._threads, count) if self._threads else nullcontext()

    def gemm(self, first: Tensor, second: Tensor, result: Tensor, alpha: float, beta: float) -> None:
        """`result = alpha * first @ second + beta * result`, for a contiguous `result` and no empty axis.

        Which operands are transposed selects the library's kernel and so its bits. These are PyTorch's choices.
        """
        if result.shape[1] > 1:
            first, second, result = second.T, first.T, result.T
        (first, flip_first, lead_first), (second, flip_second, lead_second) = _operand(first), _operand(second)
        sizes = (*result.shape, first.shape[1], lead_first, lead_second, result.shape[0])
        if max(sizes) >= 2**31:
            raise UsageError("A matrix has an axis too long for a BLAS: use a smaller batch.")
        real = DTYPES[result.dtype]
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (first, second, result)]
        scales = [ctypes.byref(real(each)) for each in (alpha, beta)]
        self._call(self._products[result.dtype], (flip_first, flip_second), sizes, pointers, scales)

    def _call(
        self, product: Any, flips: tuple[bool, bool], sizes: tuple[int, ...], pointers: list[Any], scales: list[Any]
    ) -> None:
        # On a little-endian machine, a 64-bit integer serves libraries of either integer width.
        m, n, k, lda, ldb, ldc = (ctypes.byref(ctypes.c_int64(size)) for size in sizes)
        (a, b, c), (alpha, beta), length = pointers, scales, ctypes.c_size_t(1)
        product(
            *(b"T" if flip else b"N" for flip in flips), m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, length, length
        )


def _operand(matrix: Tensor) -> tuple[Tensor, bool, int]:
    """The matrix, whether a column-major reader must transpose it, and its leading dimension."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if down == 1 and across >= rows:
        return matrix, False, across
    if across == 1 and down >= columns:
        return matrix, True, down
    return matrix.T.contiguous().T, False, rows
