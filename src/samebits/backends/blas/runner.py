"""The backend that all linear algebra libraries share."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from samebits import ambient
from samebits.backends import options as parse
from samebits.backends.blas.library import Library
from samebits.backends.blas.routing import Routing
from samebits.backends.eager import Eager
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.inputs.call import Call


class Blas(Eager):
    accepts: ClassVar[dict[str, Parser]] = {
        **parse.COMMON,
        "isa": Eager.accepts["isa"],
        "convs": parse.switch,
    }
    kernels: ClassVar[dict[str, str]] = {}
    """For each `isa=`, a word in the library's version that proves it. Empty where the library does not tell."""

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self._library = self.load()
        self._routing = Routing(self._library, options.get("convs", False))
        self._bypassed: int | None = None
        """The first call whose products all stayed on PyTorch's own kernels."""
        # Switching attention's kernels costs as much as a small model's whole forward pass.
        plain = all(type(part).__module__.startswith("torch.nn.") for part in module.modules())
        self._may_attend = not plain or any(isinstance(part, nn.MultiheadAttention) for part in module.modules())

    @abstractmethod
    def load(self) -> Library: ...

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            super().running(),
            ambient.unfused() if self._may_attend else nullcontext(),
            self._library.using_threads(self.options.get("threads")),
            self._routing,
        ):
            yield

    def forward(self, call: Call) -> Any:
        served, left = self._routing.served, self._routing.left["products"]
        output = super().forward(call)
        if self._routing.served == served and self._routing.left["products"] > left:
            self._bypassed = self._bypassed or self.calls
        return output

    def evidence(self) -> Evidence:
        plain, served, left = super().evidence(), self._routing.served, +self._routing.left
        details = plain.details | {"file": self._library.file, "torch": str(torch.__version__)}
        if left:
            details["left to PyTorch"] = ", ".join(f"{count} {kind}" for kind, count in left.items())
        fallback = plain.fallback
        kernel = self.kernels.get(self.options.get("isa", ""), "")
        if not served:
            remedy = "add convs=on" if left["convolutions"] else "it takes float32 and float64 matrix products only"
            fallback = f"the library received no call: {remedy}."
        elif self._bypassed:
            fallback = f"call {self._bypassed} did not reach the library: it takes float32 and float64 products only."
        elif kernel not in self._library.version:
            fallback = f"{self._library.version} has no {self.options['isa']} kernels: drop isa=."
        with self.settings(), self._library.using_threads(self.options.get("threads")):
            threads = self._library.threads
        work = f"{served} matrix products served"
        return replace(plain, library=self._library.version, threads=threads, work=work, details=details,
                       fallback=fallback)  # fmt: skip
