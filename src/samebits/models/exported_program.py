"""A `.pt2` program from `torch.export`. The archive can hold pickles and compiled code, so it must be trusted."""

from pathlib import Path

import torch
from torch import nn

from samebits.errors import UsageError

TRUSTED = "@trusted"


def is_program(spec: str) -> bool:
    return spec.removesuffix(TRUSTED).lower().endswith(".pt2")


def load_program(spec: str) -> nn.Module:
    if not (path := Path(spec.removesuffix(TRUSTED))).is_file():
        raise UsageError(f"The file {path} does not exist: check the path.")
    if not spec.endswith(TRUSTED):
        raise UsageError(f"Loading {spec} can run any code that is in it: if you trust it, write {spec}{TRUSTED}.")
    return torch.export.load(path).module()
