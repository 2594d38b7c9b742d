"""BLIS, as the system ships it."""

import ctypes
import ctypes.util
from typing import ClassVar

from samebits.backends.blas.library import Library, load, text
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options


class Blis(Blas):
    summary = "eager, with matrix products by BLIS"
    kernels: ClassVar[dict[str, str]] = {"default": "penryn", "avx2": "haswell", "avx512": "skx"}

    @classmethod
    def missing(cls, options: Options) -> str | None:
        if ctypes.util.find_library("blis") is None:
            return "it is not installed: run apt-get install libblis4-pthread, or use blas:path= for your own build"
        return super().missing(options)

    def load(self) -> Library:
        handle = load(str(ctypes.util.find_library("blis")))
        handle.bli_init()
        kernels = text(handle.bli_arch_string, handle.bli_arch_query_id())
        threads = handle.bli_thread_get_num_threads, lambda n: handle.bli_thread_set_num_threads(ctypes.c_int64(n))
        return Library(handle, f"BLIS {text(handle.bli_info_get_version_str)} ({kernels})", threads)
