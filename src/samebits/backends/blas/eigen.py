"""Eigen, built from the system's headers on first use."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

import torch

from samebits.backends.blas.library import Library, load, text
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options
from samebits.errors import CannotRun
from samebits.files import write_atomically

_SOURCE = Path(__file__).with_suffix(".cpp")
_MACHINES = {"default": "x86-64", "avx2": "haswell", "avx512": "skylake-avx512"}


def _headers() -> Path | None:
    folders = (Path(prefix, "include", "eigen3") for prefix in ("/usr", "/usr/local", "/opt/homebrew"))
    return next((folder for folder in folders if (folder / "Eigen" / "Core").is_file()), None)


class Eigen(Blas):
    summary = "eager, with matrix products by Eigen"
    kernels: ClassVar[dict[str, str]] = {"default": "128-bit", "avx2": "256-bit", "avx512": "512-bit"}

    @classmethod
    def missing(cls, options: Options) -> str | None:
        if _headers() is None or shutil.which("c++") is None:
            return "its headers or a C++ compiler are missing: run apt-get install libeigen3-dev g++"
        return super().missing(options)

    def load(self) -> Library:
        headers = _headers()
        assert headers is not None
        machine = _MACHINES.get(self.options.get("isa", ""), "native")
        command = ["c++", "-std=c++17", "-O2", "-DNDEBUG", f"-march={machine}", "-shared", "-fPIC", f"-I{headers}"]
        # A home folder can be shared by machines with different CPUs.
        key = repr((command, _SOURCE.read_text(), (headers / "Eigen" / "Core").stat().st_mtime,
                    sorted(torch.cpu.get_capabilities().items())))  # fmt: skip
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samebits")
        built = cache / f"libeigen-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
        if not built.exists():
            with self.announce("Building Eigen (once)"), tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, built.name)
                done = subprocess.run([*command, _SOURCE, "-o", draft], capture_output=True, text=True, check=False)
                if done.returncode:
                    raise CannotRun(f"Building Eigen failed ({done.stderr.strip()[:200]}): check the C++ compiler.")
                write_atomically(built, draft.read_bytes())
        handle = load(str(built))
        return Library(handle, f"Eigen {text(handle.eigen_version)}", (lambda: 1, lambda count: None))
