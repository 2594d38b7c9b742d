"""Intel MKL: the copy inside PyTorch's x86 wheels, or another one by its path."""

import ctypes
import re
from pathlib import Path
from typing import ClassVar

import torch

from samebits.backends import options as parse
from samebits.backends.blas.library import Library, load
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options, Parser

_IN_TORCH = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"


class Mkl(Blas):
    summary = "eager, with matrix products by Intel MKL"
    accepts: ClassVar[dict[str, Parser]] = Blas.accepts | {"path": parse.file}

    @classmethod
    def missing(cls, options: Options) -> str | None:
        if "path" not in options and not (_IN_TORCH.exists() and hasattr(load(str(_IN_TORCH)), "MKL_Get_Max_Threads")):
            return "this PyTorch holds no MKL: on x86, pip install mkl and add path= with its libmkl_rt.so"
        return super().missing(options)

    def load(self) -> Library:
        handle = load(str(self.options.get("path", _IN_TORCH).absolute()))
        banner = ctypes.create_string_buffer(256)
        handle.MKL_Get_Version_String(banner, len(banner))
        version = re.search(r"Version (\S+?)(-|\s)", banner.value.decode())
        threads = handle.MKL_Get_Max_Threads, handle.MKL_Set_Num_Threads_Local
        return Library(handle, f"MKL {version[1] if version else banner.value.decode()}", threads)
