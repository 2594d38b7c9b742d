"""One call of a model, and how to cut and join calls along their samples."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.floats import digest, dtype_name

Forward = Callable[["Call"], Any]


class _FirstPass(Exception):
    """Carries a call out of the procedure that makes it."""


class Procedure(ABC):
    """A use of a model that takes more than one plain call. It travels in a call as the keyword `procedure`."""

    keeps_state: ClassVar[bool] = False
    """Whether it relies on what one call leaves in the model for the next. Then it runs once on each copy."""
    per_token: ClassVar[bool] = False
    """Whether its outputs have a row for each token of the call's longest prompt."""

    @abstractmethod
    def serve(self, forward: Forward, call: "Call", options: Mapping[str, Any]) -> Any:
        """Do it as a backend with these options would."""

    @abstractmethod
    def define(self, forward: Forward, call: "Call") -> Any:
        """Do it in the plainest way, which defines the right result."""


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of `model(*args, **kwargs)`, and optionally the right answer for each sample."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: Tensor | None = None
    whole: bool = field(default=False, kw_only=True)
    """Whether it is never split into samples, as a stream is not."""
    alone: bool = field(default=False, kw_only=True)
    """Whether it is a saved chimera, which holds only as it was found."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "args", (self.args,) if isinstance(self.args, Tensor) else tuple(self.args))
        object.__setattr__(self, "kwargs", dict(self.kwargs or {}))
        if self.labels is not None:
            object.__setattr__(self, "labels", torch.as_tensor(self.labels))

    @cached_property
    def tensors(self) -> trees.Leaves:
        """Every tensor argument, by its position or keyword."""
        return trees.tensors(self.args) | trees.tensors(self.kwargs)

    @cached_property
    def rows(self) -> int | None:
        """Length of the first axis that all tensors share, or None if they share none."""
        lengths = {len(tensor) for tensor in self.tensors.values() if tensor.ndim}
        return lengths.pop() if len(lengths) == 1 and not self.whole else None

    @property
    def samples(self) -> int:
        return 1 if self.rows is None else self.rows

    @cached_property
    def form(self) -> str:
        """Equal for calls that differ only in their tensors' values and shapes."""
        return repr(trees.map_tensors((self.args, self.kwargs), lambda tensor: (tensor.dtype, tensor.ndim)))

    @cached_property
    def digest(self) -> str:
        """Equal for calls with the same arguments."""
        return hashlib.sha256(" ".join([self.form, *map(digest, self.tensors.values())]).encode()).hexdigest()

    @property
    def procedure(self) -> Procedure | None:
        return found if isinstance(found := self.kwargs.get("procedure"), Procedure) else None

    def without_procedure(self) -> "Call":
        if self.procedure is None:
            return self
        return replace(self, kwargs={key: value for key, value in self.kwargs.items() if key != "procedure"})

    def on(self, function: Callable[..., Any]) -> Any:
        """The plain result of this call on a model."""
        if self.procedure is not None:
            return self.procedure.define(lambda step: step.on(function), self)
        return function(*self.args, **self.kwargs)

    def first_pass(self, options: Mapping[str, Any]) -> "Call":
        """The first plain call that a backend with these options would make for this one, without a KV cache."""
        if self.procedure is None:
            return self

        def stop(step: Call) -> Any:
            raise _FirstPass(step)

        try:
            self.procedure.serve(stop, self, {**options, "cache": None})
        except _FirstPass as first:
            step: Call = first.args[0]
        return step

    def describe(self) -> str:
        shapes = [f"{dtype_name(each.dtype)} {tuple(each.shape)}" for each in self.tensors.values()]
        return ", ".join(shapes) or "no tensors"

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return replace(self, args=trees.map_tensors(self.args, change), kwargs=trees.map_tensors(self.kwargs, change))

    def with_tensors(self, values: Iterable[Tensor]) -> "Call":
        remaining = iter(values)
        return self.map(lambda _: next(remaining))

    def copy(self) -> "Call":
        return self.with_tensors(trees.copy_tensors(self.tensors.values()))

    def to(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> "Call":
        """Move every tensor to `device`, and cast the floating-point ones to `dtype`."""
        if dtype is None and device is None:
            return self
        return self.map(lambda tensor: tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None))

    def take(self, rows: slice | list[int]) -> "Call":
        part = self.map(lambda tensor: tensor[rows] if tensor.ndim else tensor)
        return replace(part, labels=None if self.labels is None else self.labels[rows])

    def split(self, sizes: int | Sequence[int]) -> list["Call"]:
        """Consecutive parts of the given size or sizes. A call without a sample axis stays whole."""
        if self.rows is None:
            return [self]
        parts = torch.arange(self.rows).split(sizes if isinstance(sizes, int) else list(sizes))
        return [self] if len(parts) == 1 else [self.take(slice(int(part[0]), int(part[-1]) + 1)) for part in parts]

    def joins(self, other: "Call") -> bool:
        """Whether the two can run as one batch."""
        if None in (self.rows, other.rows) or self.form != other.form:
            return False
        pairs = zip(self.tensors.values(), other.tensors.values(), strict=True)
        alike = all(a.shape[1:] == b.shape[1:] if a.ndim else torch.equal(a, b) for a, b in pairs)
        return alike and (self.labels is None) == (other.labels is None)

    def check(self) -> "Call":
        if self.rows == 0:
            raise UsageError("The inputs hold no samples: give at least one along the first axis.")
        if self.labels is not None and self.labels.shape[:1] != (self.samples,):
            raise UsageError(
                f"The labels have shape {tuple(self.labels.shape)} for {self.samples} samples: give one for each."
            )
        return self


def join(calls: Sequence[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    columns = zip(*(call.tensors.values() for call in calls), strict=True)
    joined = calls[0].with_tensors(torch.cat(column) if column[0].ndim else column[0] for column in columns)
    labels = [call.labels for call in calls if call.labels is not None]
    return replace(joined, labels=torch.cat(labels) if labels else None)


def repeated_rows(rows: int, size: int) -> tuple[Tensor, ...]:
    """Row numbers in batches of exactly `size`, the last one filled up with repeats."""
    return tuple((torch.arange(-(-rows // size) * size) % rows).split(size))
