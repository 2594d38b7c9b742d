"""What passes between a task and the backends that it drives."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from samebits import defaults, trees
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.models.text import Encoded, Text


@dataclass(frozen=True)
class Batch:
    """A call, and which of the user's samples it holds."""

    call: Call
    samples: Sequence[int]
    sizes: Sequence[int] | None = None
    """Of the user's calls that were joined to make this one."""
    prompts: Sequence[Encoded] = ()
    text: Text | None = None
    parts: Mapping[str, int] = field(default_factory=dict)
    """For a stream: the start of each of its calls' output paths, and that call's first sample."""
    contents: Sequence[int] = ()
    """For a task that takes the whole set: a number for each sample, which is equal for equal samples."""

    @classmethod
    def of(cls, call: Call, start: int = 0) -> "Batch":
        return cls(call, range(start, start + call.samples))

    def with_arguments(self, **keywords: Any) -> "Batch":
        return replace(self, call=replace(self.call, kwargs={**self.call.kwargs, **keywords}))

    def content_hashes(self) -> list[int]:
        if self.prompts:
            return [hash(tuple(encoded.tokens)) for encoded in self.prompts]
        rows = self.call.split(1) if self.call.rows else []
        return [hash(row.digest) for row in rows] if len(rows) == len(self.samples) else list(self.samples)

    def rows(self, outputs: trees.Leaves) -> int:
        """The number of samples if every output has a row for each, and otherwise one."""
        return self.call.samples if all(values.shape[:1] == (self.call.rows,) for values in outputs.values()) else 1


@dataclass(frozen=True)
class Output:
    """What one backend gave for one call."""

    value: Any
    effects: trees.Leaves = field(default_factory=dict)
    """The inputs and buffers that the call changed, with their new values."""
    overwritten: tuple[str, ...] = ()
    """The paths of earlier outputs whose memory this call wrote to."""
    again: "Output | None" = None
    """A second run of the same call, if it gave other bits."""

    @cached_property
    def leaves(self) -> trees.Leaves:
        return trees.leaves(self.value)

    def map(self, change: Callable[[trees.Leaves], trees.Leaves]) -> "Output":
        return replace(self, value=change(self.leaves), again=self.again and self.again.map(change))


Outputs = dict[str, Output]
"""By backend label. A backend that has stopped working has no entry."""


@dataclass(frozen=True)
class ToAnswer:
    """Outputs from which to read and compare the answers."""

    batch: Batch
    outputs: Outputs
    again: bool = False
    """Whether another pass counts these samples, so that this one can only add changed answers."""


@dataclass(frozen=True)
class ToJudge:
    """Outputs to judge against the reference's for the same call."""

    batch: Batch
    outputs: Outputs
    stage: str = ""
    """Names a later pass over samples that were seen before, which runs other kernels."""
    in_full: ToAnswer | None = None
    """The call and outputs before they were narrowed down for the reference, if they were."""


Progress = Iterator[ToAnswer | ToJudge | str]
"""What a task yields as it drives the backends. A string is a note for the result."""


class Sides(Protocol):
    """The backends of a comparison, as a task sees them."""

    @property
    def labels(self) -> list[str]: ...

    @property
    def recorded(self) -> list[str]:
        """Those that can answer only for the calls that they recorded."""

    @property
    def caching(self) -> list[str]:
        """Those that keep a KV cache."""

    @property
    def changed(self) -> Collection[int]:
        """The samples whose answer has changed so far."""

    def run(self, batch: Batch, only: Collection[str] | None = None, twice: bool = False) -> Outputs:
        """With `twice`, each backend runs the call again, to show whether it is repeatable."""

    def ahead(
        self, batches: Iterable[Batch], title: str, total: int | None, first: int | None = None
    ) -> Iterator[Batch]:
        """Yield the batches and show progress, for as long as there are backends to compare.

        Remote backends, or only the `first` few of them, start on the next batches meanwhile.
        """


@dataclass(frozen=True)
class Decoding:
    """How much a model that writes text writes."""

    new_tokens: int = defaults.NEW_TOKENS
    decode: int | str = defaults.DECODE
    """How many samples every backend also decodes token by token, or "all"."""
    recorded: Sequence[int] | None = None
    """The samples that a recording decoded, which settle the choice."""

    def __post_init__(self) -> None:
        if self.new_tokens < 1 or not (self.decode == "all" or str(self.decode).isdecimal()):
            raise UsageError("new_tokens must be 1 or more, and decode a number of prompts or all: correct them.")


@dataclass(frozen=True)
class Job:
    """The user's inputs, ready for a task to drive the backends through them."""

    batches: Iterator[Batch]
    total: int | None
    """The number of samples, if it is known."""
    text: Text | None = None
    """How the model reads prompts or writes text."""
    prompts: Sequence[Encoded] = ()
    from_file: bool = False
    """Whether samebits made the batches, so that they mean nothing to the user."""
    batch_sizes: Collection[int] = ()
    """What the backends' `batch=` options ask for."""
    decoding: Decoding = field(default_factory=Decoding)
    seed: int = 0
