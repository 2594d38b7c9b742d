"""The recording format: one backend's run, with all that another machine needs to compare itself with it.

docs/recordings.md describes it. A field that a later release adds needs a default; any other change raises `FORMAT`.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from samebits import trees
from samebits.archive import MANIFEST, Reader, Stored, Writer
from samebits.backends.backend import Traits
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt

KIND = "samebits recording"
FORMAT = 1
Phase = Literal["call", "encode", "write", "score", "decode"]
"""A plain call, or what was done with a batch of prompts or sounds."""


@dataclass(frozen=True)
class StoredCall:
    arguments: Any
    """`(args, kwargs)`, as `_encode` writes it."""
    labels: Stored | None
    whole: bool = False
    alone: bool = False


@dataclass(frozen=True)
class StoredBatch:
    """One batch: `count` samples from index `start`. For decoding, that is an index into the decoded samples."""

    phase: Phase
    start: int
    count: int
    call: StoredCall | None
    """None for prompts, which the manifest holds once."""
    outputs: dict[str, Stored]
    effects: dict[str, Stored]


@dataclass(frozen=True)
class StoredReference:
    samples: list[int]
    truth: dict[str, Stored]
    """The float64 run's outputs and side effects."""
    spread: dict[str, Stored]
    """How far the simulated backends moved each element of those."""
    call: StoredCall | None
    """Kept for the first few, so that another machine can tell whether its model is the same function."""


@dataclass(frozen=True)
class StoredProbe:
    """An input at the decision boundary, near sample `index`."""

    index: int
    name: str
    input: Stored
    original: Stored
    change: float
    passes: int
    call: StoredCall
    outputs: dict[str, Stored]


@dataclass(frozen=True)
class StoredText:
    kind: Literal["causal", "classifier", "embedding"]
    new_tokens: int
    prompts: list[Prompt]
    tokens: list[list[int]]
    choices: list[list[int]]
    passages: list[list[int]] = field(default_factory=list)
    """Where each prompt's second text starts and stops among its tokens."""


@dataclass(frozen=True)
class Manifest:
    kind: str
    format: int
    model: str
    classes: list[str]
    weights: dict[str, str]
    """A digest of each parameter and buffer, as loaded."""
    environment: dict[str, str]
    options: dict[str, str]
    """The backend's `dtype` and `tf32`, which say what precision was asked for."""
    traits: Traits
    side: Any
    """The backend's `SideResult`, as it was judged when it ran."""
    answer: str
    steps: list[StoredBatch]
    references: list[StoredReference]
    probes: list[StoredProbe] = field(default_factory=list)
    text: StoredText | None = None
    task: str | None = None
    """The model's own task, as `answer=` spells it."""
    stream: str | None = None
    """The task that drove it, if its calls were one stream."""
    decoded: list[int] | None = None
    """The samples that were decoded token by token. None stands for the first ones."""


def is_recording(path: Path) -> bool:
    """By its content, since users name it as they like. One that is cut short has only its first member's name."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return start.startswith(b"PK") and start[30:].startswith((b"tensors/0", MANIFEST.encode()))


class Recording(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "recording")
        with self.reading():
            if self.content["kind"] != KIND:
                raise ValueError("it has another kind")
            if self.content["format"] != FORMAT:
                raise UsageError(
                    f"{path} is a recording of format {self.content['format']!r:.20}, and this samebits reads format "
                    f"{FORMAT}: upgrade samebits."
                )
            self.manifest = self.parse(Manifest, self.content)
            self._steps: dict[Phase, list[StoredBatch]] = {}
            for step in self.manifest.steps:
                if step.start != self.count(step.phase) or not step.count:
                    raise ValueError("its batches do not follow each other")
                self._steps.setdefault(step.phase, []).append(step)
            if len(self.decoded) != self.count("decode"):
                raise ValueError("it decoded other samples than it lists")
            if self.manifest.text:
                self._check_text(self.manifest.text)
        # A batch is read to be run, and then again to be checked against what was run.
        self.call = lru_cache(2)(self._call)

    def _check_text(self, text: StoredText) -> None:
        scored = (each for step in self._steps.get("score", ()) for each in step.outputs.values())
        vocabulary = min((each.shape[2] for each in scored), default=math.inf)
        for prompt, tokens, choices in zip(text.prompts, text.tokens, text.choices, strict=True):
            expected = len(prompt.choices) if text.kind == "causal" else 0
            if not tokens or len(choices) != expected or expected == 1 or max([1, *choices]) >= vocabulary:
                raise ValueError("its prompts and tokens do not match")

    def __str__(self) -> str:
        return str(self.path)

    def count(self, phase: Phase) -> int:
        steps = self._steps.get(phase)
        return steps[-1].start + steps[-1].count if steps else 0

    @cached_property
    def samples(self) -> int:
        return max(map(self.count, self._steps), default=0)

    @cached_property
    def decoded(self) -> list[int]:
        given = self.manifest.decoded
        return list(range(self.count("decode"))) if given is None else given

    @property
    def new_tokens(self) -> int | None:
        """How many tokens its model was asked to write, if it writes."""
        if self.manifest.text:
            return self.manifest.text.new_tokens
        with self.reading():
            return max((step.outputs["tokens"].shape[1] for step in self._steps.get("write", ())), default=None)

    def covering(self, phase: Phase, start: int, stop: int) -> Iterator[tuple[int, StoredBatch, slice]]:
        """The batches that hold samples `start` up to `stop`: each with its number, and those samples' rows in it."""
        steps = self._steps[phase]
        for number in range(bisect_right(steps, start, key=lambda step: step.start) - 1, len(steps)):
            if (step := steps[number]).start >= stop:
                return
            yield number, step, slice(max(0, start - step.start), min(step.count, stop - step.start))

    def _call(self, phase: Phase, number: int) -> Call:
        with self.reading():
            step = self._steps[phase][number]
            assert step.call is not None
            if (call := self.read_call(step.call)).samples != step.count:
                raise ValueError("a batch has another size than it claims")
            return call

    def read_call(self, stored: StoredCall) -> Call:
        with self.reading():
            args, kwargs = self._decode(stored.arguments, 0)
            labels = self.get(stored.labels) if stored.labels else None
            call = Call(args, kwargs, labels, whole=stored.whole, alone=stored.alone)
            if call.rows == 0 or (call.labels is not None and call.labels.shape[:1] != (call.samples,)):
                raise ValueError("a batch has no samples, or other labels")
            return call

    def inputs(self) -> list[Prompt] | Iterator[Call]:
        if not self.samples:
            raise UsageError(f"{self} holds no samples, as its backend never ran: record it again.")
        if self.manifest.text:
            return self.manifest.text.prompts
        phase: Phase = "write" if "write" in self._steps else "call"
        return (self.call(phase, number) for number in range(len(self._steps.get(phase, ()))))

    def _decode(self, node: Any, depth: int) -> Any:
        if depth > trees.MAX_DEPTH + 2:
            raise ValueError("its inputs nest too deep")
        ((kind, value),) = node.items()
        if kind == "tensor":
            return self.get(self.parse(Stored, value))
        if kind == "dict":
            return {key: self._decode(each, depth + 1) for key, each in value.items()}
        if kind in ("tuple", "list"):
            return (tuple if kind == "tuple" else list)(self._decode(each, depth + 1) for each in value)
        if kind == "float":
            return float(value)
        if kind != "value" or isinstance(value, list | dict):
            raise ValueError("an input is of no known kind")
        return value


def store_call(writer: Writer, call: Call) -> StoredCall:
    """Without its procedure, which belongs to the model."""
    arguments = _encode(writer, (call.args, call.without_procedure().kwargs))
    return StoredCall(arguments, None if call.labels is None else writer.put(call.labels), call.whole, call.alone)


def _encode(writer: Writer, value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"tensor": writer.put(value)}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_encode(writer, each) for each in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(writer, each) for key, each in value.items()}}
    if value is None or type(value) in (bool, int, str, float):
        return {"float" if type(value) is float else "value": value}
    raise UsageError(
        f"A {type(value).__name__} among the inputs cannot be recorded: "
        "use tensors, numbers and text, in tuples, lists and dicts."
    )
