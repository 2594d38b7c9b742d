"""Streams: a model that keeps state gets its calls in order, and every backend carries its own state along."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from samebits import trees
from samebits.errors import UsageError
from samebits.inputs.call import Call, Forward, Procedure
from samebits.tasks.driving import Batch, Job, Output, Progress, Sides, ToAnswer, ToJudge
from samebits.tasks.task import Task

MOST_BYTES = 2**28
"""Of a stream's inputs. Rounding builds up from call to call, so the reference runs the whole stream."""


@dataclass(frozen=True)
class InOrder(Procedure):
    """Makes the `calls`, each `(args, kwargs)`, one after another, and returns their outputs as "call 0" and so on."""

    feed: tuple[tuple[str, str], ...] = ()
    """The path of an output, and the keyword or position under which the next call gets it."""
    keeps_state = True

    def serve(self, forward: Forward, call: Call, options: Mapping[str, Any]) -> dict[str, Any]:
        outputs, output = {}, None
        for place, (args, kwargs) in enumerate(call.kwargs["calls"]):
            args, kwargs = list(args), dict(kwargs)
            for path, argument in self.feed if place else ():
                if argument.isdecimal():
                    args[int(argument) : int(argument) + 1] = [_at(output, path)]
                else:
                    kwargs[argument] = _at(output, path)
            output = forward(Call(tuple(args), kwargs))
            outputs[f"call {place}"] = trees.copied(output)
        return outputs

    def define(self, forward: Forward, call: Call) -> dict[str, Any]:
        return self.serve(forward, call, {})


def _at(output: Any, path: str) -> Any:
    part = output
    try:
        for key in filter(None, path.split(".")):
            if isinstance(part, Mapping):
                part = part[key]
            else:
                part = part[int(key)] if isinstance(part, list | tuple) and key.isdecimal() else getattr(part, key)
    except (LookupError, AttributeError):
        paths = ", ".join(trees.leaves(output)) or "one without a name"
        raise UsageError(f"There is no output {path!r} to feed back: choose from {paths}.") from None
    return part


@dataclass(frozen=True)
class Stream(Task):
    """Drives a model through consecutive calls. `stream:1=state` passes output 1 to the next call as `state`."""

    form = "stream:OUTPUT=ARGUMENT"
    feed: Mapping[str, str | int] = field(default_factory=dict)
    """From the path of an output to the keyword or position under which the next call gets it."""
    answer: Any = "auto"
    """Each call's answer, as for `compare`."""

    @classmethod
    def parse(cls, argument: str) -> "Stream":
        pairs = [part.split("=") for part in argument.split("+") if part]
        return cls({path.strip(): name.strip() for path, name in pairs})

    @property
    def name(self) -> str:
        fed = "+".join(f"{path}={argument}" for path, argument in self.feed.items())
        return f"stream:{fed}" if fed else "stream"

    @property
    def answering(self) -> Task:
        assert isinstance(self.answer, Task)
        return self.answer

    def drive(self, job: Job, sides: Sides) -> Progress:
        parts = {f"call {place}": batch for place, batch in enumerate(_chunks(job))}
        procedure = InOrder(tuple((path, str(argument)) for path, argument in self.feed.items()))
        calls = [(batch.call.args, batch.call.kwargs) for batch in parts.values()]
        whole = Batch(
            Call((), {"procedure": procedure, "calls": calls}, whole=True),
            [sample for batch in parts.values() for sample in batch.samples],
            parts={name: batch.samples[0] for name, batch in parts.items()},
        )
        for _ in sides.ahead([whole], "Comparing the stream", None):
            outputs = sides.run(whole)
            by_call = {label: _by_call(output.leaves) for label, output in outputs.items()}
            for name, batch in parts.items():
                yield ToAnswer(batch, {label: Output(found[name]) for label, found in by_call.items() if name in found})
            yield ToJudge(whole, outputs)
        if len(parts) > 1:
            yield f"The {len(parts):,} calls ran in order as one stream, with each backend's state carried along."
        else:
            yield "The model keeps state, and one call cannot show that it is carried: give several calls, in order."


def _chunks(job: Job) -> Iterator[Batch]:
    """The user's calls as given. From a file, each sample is one call."""
    if job.prompts:
        raise UsageError("Prompts do not form a stream: give tensors, or set another answer.")
    start = size = 0
    for batch in job.batches:
        call = batch.call
        recorded = [Call(*arguments) for arguments in call.kwargs["calls"]] if call.whole else []
        for chunk in recorded or call.split(1 if job.from_file else batch.sizes or call.samples):
            if others := set(job.batch_sizes) - {chunk.samples}:
                raise UsageError(f"The model keeps state, so its calls cannot be regrouped: drop batch={min(others)}.")
            if (size := size + sum(tensor.nbytes for tensor in chunk.tensors.values())) > MOST_BYTES:
                raise UsageError(
                    f"The model keeps state, and a stream may have {MOST_BYTES >> 20} MiB of inputs: "
                    f"set limit (--limit) to {start}."
                )
            # A reader may fill the same buffer for each chunk.
            yield Batch.of(chunk.copy(), start)
            start += chunk.samples


def _by_call(outputs: trees.Leaves) -> dict[str, trees.Leaves]:
    calls: dict[str, trees.Leaves] = {}
    for path, values in outputs.items():
        name, _, rest = path.partition(".")
        calls.setdefault(name, {})[rest] = values
    return calls
