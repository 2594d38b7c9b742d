"""The name `recorded:file=FILE`, for a run that was saved on another machine or version."""

from typing import Any, ClassVar

import torch
from torch import nn

from samebits.backends import options as parse
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence, Runner
from samebits.errors import UsageError
from samebits.inputs.call import Call


class Recorded(Runner):
    """It cannot be opened: a comparison reads the recording itself, and nothing else has a use for one."""

    summary = "a run saved by samebits record: recorded:file=FILE"
    accepts: ClassVar[dict[str, Parser]] = {"file": parse.file}

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        raise UsageError(
            f"{options['file']} is a recording, which can only be compared: "
            "to see chimeras on its machine, record there with --probes."
        )

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return None if "file" in options else "it has no recording: write recorded:file=FILE"

    @classmethod
    def typical_options(cls) -> Options:
        return {"file": ""}

    def forward(self, call: Call) -> Any:
        raise NotImplementedError

    def evidence(self) -> Evidence:
        raise NotImplementedError
