"""NVIDIA cuBLAS. Each product's operands go to the GPU and its result comes back."""

import ctypes
from typing import Any

import torch

from samebits.backends.blas.library import Library, load
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options


class _OnGpu(Library):
    device = torch.device("cuda")
    symbols = (("cublasSgemm_v2", "cublasDgemm_v2"),)

    def __init__(self, handle: ctypes.CDLL) -> None:
        # PyTorch's own handle may have TF32 switched on, and a new one has cuBLAS's defaults.
        torch.cuda.init()
        self._handle, self._context, version = handle, ctypes.c_void_p(), ctypes.c_int()
        _check(handle.cublasCreate_v2(ctypes.byref(self._context)))
        _check(handle.cublasGetVersion_v2(self._context, ctypes.byref(version)))
        number = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
        super().__init__(handle, f"cuBLAS {number} ({torch.cuda.get_device_name()})")

    def _call(
        self, product: Any, flips: tuple[bool, bool], sizes: tuple[int, ...], pointers: list[Any], scales: list[Any]
    ) -> None:
        (m, n, k, lda, ldb, ldc), (a, b, c), (alpha, beta) = sizes, pointers, scales
        _check(self._handle.cublasSetStream_v2(self._context, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)))
        _check(product(self._context, *map(int, flips), m, n, k, alpha, a, lda, b, ldb, beta, c, ldc))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS returned status {status}")


class CuBlas(Blas):
    summary = "eager, with matrix products by NVIDIA cuBLAS"

    @classmethod
    def missing(cls, options: Options) -> str | None:
        if not (torch.cuda.is_available() and torch.version.cuda):
            return "PyTorch sees no NVIDIA GPU here: run on a machine with one"
        return super().missing(options)

    def load(self) -> Library:
        # PyTorch has loaded its copy, so the name alone finds it.
        return _OnGpu(load(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}"))
