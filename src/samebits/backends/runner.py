"""The protocol that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from samebits import progress
from samebits.backends.options import COMMON, Options, Parser
from samebits.errors import CannotRun, SamebitsError, brief
from samebits.floats import QUANTISED, dtype_name, dtype_option
from samebits.inputs.call import Call


@dataclass(frozen=True)
class Evidence:
    """What a backend really ran with, read back from it after the run."""

    library: str
    precision: str
    threads: int | None
    work: str
    """Kernels compiled or calls served."""
    details: dict[str, str] = field(default_factory=dict)
    fallback: str | None = None
    """Why the run does not show this backend at work, and what to do about it."""
    lowered: str | None = None
    """The precision that it used in place of the one asked for, and both remedies."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what the run left untested, supplied or did without. They change no verdict."""


class Runner(ABC):
    """One backend, opened on a private copy of one model."""

    summary: ClassVar[str]
    accepts: ClassVar[dict[str, Parser]] = COMMON
    writes_inputs: ClassVar[bool] = True
    """False where the backend only ever sees copies of its inputs, as an exported graph does."""
    keeps_cache: ClassVar[bool] = True
    """Whether a language model's KV cache can pass through it."""

    leaves_weights: ClassVar[bool] = False
    """Whether it never writes to the module's parameters, which may then share the memory of the caller's."""

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        """`dtype` is the precision asked for: the option's, or else the model's own."""
        self.module, self.options, self.dtype = module, options, dtype
        self.announce: Callable[[str], AbstractContextManager[object]] = progress.task

    @classmethod
    def missing(cls, options: Options) -> str | None:
        """Why it cannot run on this machine, and how to get it."""
        return None

    @classmethod
    def typical_options(cls) -> Options:
        """The options without which it is of no use. `samebits backends` asks `missing` about these."""
        return {}

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        """Whether it runs the user's own artefact. Then `dtype=` declares a precision, and nothing is cast."""
        return False

    @abstractmethod
    def forward(self, call: Call) -> Any:
        """Run one call. Raise `CannotRun` if it cannot be set up; any other exception counts as a crash."""

    @abstractmethod
    def evidence(self) -> Evidence: ...

    @property
    def precision(self) -> str:
        return dtype_option(self.dtype) if self.dtype in QUANTISED.values() else dtype_name(self.dtype)

    @contextmanager
    def converting(self, what: str, remedy: str = "rewrite that part of the model") -> Iterator[None]:
        """Mark compilation or export, where a failure is no fault in the backend's arithmetic."""
        with self.announce(what):
            try:
                yield
            except SamebitsError:
                raise
            except Exception as error:
                raise CannotRun(f"{what} failed ({brief(error)}): {remedy}.") from None
