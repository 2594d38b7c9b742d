"""Apple's Accelerate framework."""

import platform
import sys

from samebits.backends.blas.library import Library, load
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options


class Accelerate(Blas):
    summary = "eager, with matrix products by Apple Accelerate"

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return super().missing(options) if sys.platform == "darwin" else "it is part of macOS: run on a Mac"

    def load(self) -> Library:
        handle = load("/System/Library/Frameworks/Accelerate.framework/Accelerate")
        return Library(handle, f"Accelerate (macOS {platform.mac_ver()[0]})")
