"""OpenBLAS, as the scipy-openblas32 package ships it."""

import importlib.util
import os
from pathlib import Path
from typing import ClassVar

from samebits.backends.blas.library import Library, load, text
from samebits.backends.blas.runner import Blas


class OpenBlas(Blas):
    summary = "eager, with matrix products by OpenBLAS"
    kernels: ClassVar[dict[str, str]] = {"default": "Nehalem", "avx2": "Haswell", "avx512": "SkylakeX"}

    def load(self) -> Library:
        # Importing the package would load the library globally, where SciPy's own copy could bind to it.
        spec = importlib.util.find_spec("scipy_openblas32")
        assert spec is not None and spec.origin is not None
        # Its idle threads would spin for 2**28 cycles, on the cores that PyTorch needs between two products.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
        handle = load(str(next((Path(spec.origin).parent / "lib").glob("libscipy_openblas*"))))
        name, version, *_ = text(handle.scipy_openblas_get_config).split()
        threads = handle.scipy_openblas_get_num_threads, handle.scipy_openblas_set_num_threads
        return Library(handle, f"{name} {version} ({text(handle.scipy_openblas_get_corename)})", threads)
