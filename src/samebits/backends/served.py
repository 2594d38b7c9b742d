"""Whatever the user serves, behind a Python callable."""

from typing import Any, ClassVar

import torch
from torch import nn

from samebits import ambient
from samebits.backends.options import COMMON, Options, Parser
from samebits.backends.runner import Evidence, Runner
from samebits.errors import CannotRun, UsageError
from samebits.floats import QUANTISED
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.models.hf import is_checkpoint
from samebits.models.loading import load_served
from samebits.models.quantised_parts import dequantised_from, quantised_parts, quantiser_of
from samebits.models.quantised_settings import RefusedQuantiser

KIND, FUNCTION, QUANTISED_MODULE = "callable", "a function", "a quantised module"
"""A key of the evidence's details, and two of its values."""
_OWN_INPUTS = "The served checkpoint got the model's inputs, so its own tokenizer or processor was not tested."
_WEIGHTS_ONLY = "The fp8 checkpoint ran with dequantised weights. A GPU's kernels round the activations too."


class _Name(str):
    """The text of `call=`. It keeps the module that it names, so that reading and running it take one load."""

    module: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Name, (str(self),)


def served_object(options: Options) -> Any:
    """What `call` is or names. Copy a module before changing it."""
    name = options["call"]
    if not isinstance(name, _Name):
        return name
    if name.module is not None:
        return name.module
    try:
        target = load_served(name)
    except RefusedQuantiser as refusal:
        raise CannotRun(str(refusal)) from None
    name.module = target if isinstance(target, nn.Module) else None
    return target


class Served(Runner):
    summary = "your own callable or checkpoint: python:call=file.py:name"
    leaves_weights = True
    accepts: ClassVar[dict[str, Parser]] = {key: each for key, each in COMMON.items() if key != "attention"} | {
        "call": _Name
    }

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        target = served_object(options)
        if not callable(target):
            raise UsageError(f"{options['call']} is a {type(target).__name__}: name a function or a module.")
        self._target = private_copy(target) if isinstance(target, nn.Module) else target
        super().__init__(self._target if isinstance(target, nn.Module) else nn.Module(), options, dtype)
        self._calls = 0

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return None if "call" in options else "it has nothing to call: write python:call=file.py:name"

    @classmethod
    def typical_options(cls) -> Options:
        return {"call": ""}

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        return True

    def forward(self, call: Call) -> Any:
        self._calls += 1
        with ambient.setting(torch.get_num_threads, torch.set_num_threads, self.options.get("threads")):
            return self._target(*call.args, **call.kwargs)

    def evidence(self) -> Evidence:
        libraries = sorted({str(quantiser_of(part)) for part in quantised_parts(self.module).values()})
        basis, lowered = "declared" if "dtype" in self.options else "assumed", None
        if libraries and self.dtype in QUANTISED.values():
            basis = ", ".join(libraries)
        # torch.ao also packs float16 weights, which that declaration covers.
        elif libraries and "dtype" in self.options and (libraries, self.dtype) != (["torch.ao"], torch.float16):
            lowered = (
                f"{libraries[0]}'s quantised layers in place of {self.precision}: drop dtype=, or serve it in float."
            )
        is_saved = isinstance(self.options["call"], str) and is_checkpoint(self.options["call"])
        kind = QUANTISED_MODULE if libraries or dequantised_from(self.module) else "a module"
        return Evidence(
            "your checkpoint" if is_saved else "your callable",
            f"{self.precision} ({basis})",
            self.options.get("threads"),
            f"{self._calls} calls",
            {KIND: kind if self._target is self.module else FUNCTION},
            lowered=lowered,
            notes=[_OWN_INPUTS] * is_saved + [_WEIGHTS_ONLY] * bool(dequantised_from(self.module)),
        )
