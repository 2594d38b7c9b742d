"""Whatever the user serves, behind a Python callable."""

from typing import Any, ClassVar

import torch
from torch import nn

from samebits import ambient
from samebits.backends.options import COMMON, Options, Parser
from samebits.backends.runner import Evidence, Runner
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.models.importing import import_object
from samebits.models.loading import built


class Served(Runner):
    summary = "your own callable: python:call=file.py:name"
    leaves_weights = True
    accepts: ClassVar[dict[str, Parser]] = {key: each for key, each in COMMON.items() if key != "attention"} | {
        "call": str
    }

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        target = options["call"]
        if isinstance(target, str):
            with ambient.seeded(0):
                target = built(import_object(target))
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
        precision = f"{self.precision} ({'declared' if 'dtype' in self.options else 'assumed'})"
        return Evidence("your callable", precision, self.options.get("threads"), f"{self._calls} calls")
