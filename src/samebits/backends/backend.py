"""A backend as users name it, and the table of those that exist."""

import difflib
import importlib.metadata
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits.backends.blas import accelerate, blis, cublas, eigen, mkl, openblas, other
from samebits.backends.compiled import Inductor
from samebits.backends.cudagraphs import CudaGraphs
from samebits.backends.eager import Eager
from samebits.backends.exported import Exported
from samebits.backends.onnxruntime import OnnxRuntime
from samebits.backends.openvino import OpenVino
from samebits.backends.options import Options
from samebits.backends.recorded import Recorded
from samebits.backends.runner import Runner
from samebits.backends.served import Served
from samebits.errors import UsageError
from samebits.floats import QUANTISED, dtype_name

RUNNERS: dict[str, type[Runner]] = {
    "eager": Eager,
    "inductor": Inductor,
    "cudagraphs": CudaGraphs,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "mkl": mkl.Mkl,
    "openblas": openblas.OpenBlas,
    "blis": blis.Blis,
    "eigen": eigen.Eigen,
    "accelerate": accelerate.Accelerate,
    "cublas": cublas.CuBlas,
    "blas": other.OtherBlas,
    "python": Served,
    "recorded": Recorded,
}


def _plugins() -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group="samebits.backends")}


def _runner(name: str) -> type[Runner]:
    if name in RUNNERS:
        return RUNNERS[name]
    plugins = _plugins()
    if name not in plugins:
        close = difflib.get_close_matches(name, [*RUNNERS, *plugins], 1)
        advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join([*RUNNERS, *plugins])}."
        raise UsageError(f"There is no backend {name!r}: {advice}")
    runner: type[Runner] = plugins[name].load()
    return runner


@dataclass(frozen=True)
class Traits:
    """What a criterion must know of a backend. Recordings store it, so a new field needs a default."""

    writes_inputs: bool
    keeps_cache: bool
    declares_dtype: bool
    shows_buffers: bool = True
    """False for a callable, whose state cannot be seen and whose outputs need not have the model's names."""
    may_omit_outputs: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    """A way to run a model. Functions that take one also take its `name:option=value,...` string."""

    label: str
    runner: type[Runner]
    options: Options
    stored_traits: Traits | None = None
    """For a recording that has been opened, those of the backend that it recorded."""

    @property
    def is_recording(self) -> bool:
        return self.runner is Recorded

    @property
    def format(self) -> str | None:
        """int8, int4 or fp8, as declared or as a comparison read it from the file or module. None for floats."""
        return next((name for name, dtype in QUANTISED.items() if dtype == self.options.get("dtype")), None)

    @property
    def is_quantised(self) -> bool:
        return self.format is not None

    @property
    def traits(self) -> Traits:
        runner, options = self.runner, self.options
        return self.stored_traits or Traits(
            runner.writes_inputs,
            runner.keeps_cache,
            declares_dtype=runner.is_foreign(options) and "dtype" in options,
            shows_buffers=runner is not Served,
            may_omit_outputs=issubclass(runner, Exported) and "file" in options,
        )

    @classmethod
    def parse(cls, spec: "str | Backend") -> "Backend":
        if isinstance(spec, Backend):
            return spec
        if not isinstance(spec, str):
            raise UsageError(f"A {type(spec).__name__} is not a backend: wrap it with Backend.from_callable.")
        name, _, rest = spec.strip().partition(":")
        # A comma starts a new option only before `key=`, so that paths may hold commas.
        parts = [part for part in re.split(r",(?=\s*\w+\s*=)", rest.strip(", ")) if part]
        pairs = [(key.strip().lower(), value.strip()) for key, _, value in (part.partition("=") for part in parts)]
        return cls._checked(spec.strip(), _runner(name.strip().lower()), pairs, {})

    @classmethod
    def from_callable(
        cls, fn: Callable[..., Any], name: str | None = None, dtype: str | torch.dtype | None = None, **options: object
    ) -> "Backend":
        """Wrap what you serve. `fn` gets the model's own arguments; `dtype` declares the precision it computes in."""
        if dtype is not None:
            options["dtype"] = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        label = name or str(getattr(fn, "__name__", type(fn).__name__))
        return cls._checked(label, Served, [(key, str(value)) for key, value in options.items()], {"call": fn})

    @classmethod
    def _checked(cls, label: str, runner: type[Runner], pairs: list[tuple[str, str]], options: Options) -> "Backend":
        for key, value in pairs:
            if key not in runner.accepts:
                raise UsageError(f"{label!r} has the unknown option {key!r}: choose from {', '.join(runner.accepts)}.")
            if key in options:
                raise UsageError(f"{label!r} sets {key} twice: keep one.")
            try:
                options[key] = runner.accepts[key](value)
            except UsageError:
                raise
            except ValueError as expected:
                raise UsageError(f"{label!r} cannot take {key}={value!r}: write {expected}.") from None
        if options.get("dtype") in QUANTISED.values() and not runner.is_foreign(options):
            raise UsageError(f"{label!r} does not quantise: give your quantised model with file= or python:call=.")
        backend = cls(label, runner, options)
        # One that is placed on other nodes is checked there.
        if "resource" not in options:
            backend.check_available()
        return backend

    def check_available(self) -> None:
        if reason := self.runner.missing(self.options):
            raise UsageError(f"{self.label} cannot run, as {reason}.")


BackendLike = str | Backend


def parse_backends(on: BackendLike | Iterable[BackendLike], at_least: int) -> list[Backend]:
    """Each with a label of its own, so that the same backend can be compared with itself."""
    backends = [Backend.parse(each) for each in ([on] if isinstance(on, str | Backend) else on)]
    if len(backends) < at_least:
        raise UsageError(
            f"This takes at least {at_least} backends: name the one you validated, then the one you serve."
        )
    labels = [backend.label for backend in backends]
    return [
        replace(backend, label=f"{backend.label} #{place + 1}") if backend.label in labels[:place] else backend
        for place, backend in enumerate(backends)
    ]


@dataclass(frozen=True)
class Availability:
    name: str
    summary: str
    options: tuple[str, ...]
    missing: str | None


def list_backends() -> list[Availability]:
    """Every backend, and for those that cannot run here, how to get them."""
    runners = {name: _runner(name) for name in (*RUNNERS, *_plugins())}
    return [
        Availability(name, runner.summary, tuple(runner.accepts), runner.missing(runner.typical_options()))
        for name, runner in runners.items()
    ]
