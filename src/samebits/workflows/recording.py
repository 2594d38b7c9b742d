"""`record`: save one backend's run, to compare with it on another machine or version."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from samebits import defaults
from samebits.archive import Writer
from samebits.backends.backend import BackendLike, parse_backends
from samebits.chimeras.plan import Plan
from samebits.chimeras.probing import BoundaryTarget
from samebits.chimeras.searching import as_searched, open_samples, search_testbed
from samebits.comparison.comparing import compared
from samebits.comparison.preparing import prepare, recording_at
from samebits.comparison.results import Cause, SideResult
from samebits.errors import CannotRun, UsageError
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed, check_limit
from samebits.files import check_writable, drafting
from samebits.inputs.call import Call
from samebits.inputs.prompts import are_prompts
from samebits.inputs.protection import check_unread, files_read
from samebits.models.loading import ModelLike
from samebits.recordings.format import Recording, StoredProbe, store_call
from samebits.results import document, plain
from samebits.tasks.driving import Batch, Decoding
from samebits.tasks.table import parse_task, storable_name
from samebits.workflows.recorder import Recorder


@dataclass(frozen=True)
class Record:
    """What `record` saved, and how the backend fared against the float64 reference."""

    model: str
    file: str
    samples: int
    probes: int
    side: SideResult
    nan_samples: list[int]
    notes: list[str]

    @property
    def verdict(self) -> str:
        cleared = "quantisation" if self.side.format else "rounding"
        return "fault" if self.side.fault else "inconclusive" if self.side.doubt else cleared

    @property
    def causes(self) -> list[Cause]:
        return list(self.side.fault.causes) if self.side.fault else []

    @property
    def findings(self) -> set[str]:
        return {name for name, found in {"fault": self.side.fault, "nan": self.nan_samples}.items() if found}

    @property
    def summary(self) -> str:
        side, probes = self.side, f" and {self.probes:,} probes" if self.probes else ""
        saved = f"Recorded {self.samples:,} samples{probes} on {side.label} in {self.file}."
        if side.fault:
            return f"Fault: {side.label} has {side.fault.message}. {saved}"
        cleared = "It is within rounding of float64."
        if soundness := side.questions.get("soundness"):
            cleared = f"It runs in {side.format}. {soundness.detail}"
        return f"Inconclusive: {side.doubt} {saved}" if side.doubt else f"{saved} {cleared}"

    @property
    def next_step(self) -> str:
        if self.side.fault or self.side.doubt:
            return "Remove the cause above and record again, or every comparison with this file will repeat it."
        return f"Compare with it anywhere: --on recorded:file={self.file}"

    def __str__(self) -> str:
        return "\n".join([self.summary, *map(str, self.causes), *self.notes, f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        return document(
            "record",
            **plain(self),
            verdict=self.verdict,
            causes=self.causes,
            summary=self.summary,
            next_step=self.next_step,
        )


def record(
    model: ModelLike,
    inputs: object,
    on: BackendLike | Iterable[BackendLike],
    file: Path | str,
    *,
    probes: int | bool = 0,
    reference: str = "some",
    answer: str = "auto",
    limit: int | None = None,
    seed: int = 0,
    new_tokens: int = defaults.NEW_TOKENS,
    decode: int | str = defaults.DECODE,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
) -> Record:
    """Run one backend, judge it against float64, and save all that in `file`.

    `probes` is the number of samples to push to the decision boundary too; they are read as `search` reads them.
    `reference="all"` gives every sample the float64 run. `inputs` may be another recording, whose probes are kept.
    """
    check_limit(limit)
    check_writable(path := Path(file))
    on = parse_backends(on, at_least=1)
    check_unread([path], files_read([getattr(model, "source", model)], inputs, [backend.label for backend in on]))
    if reference not in ("some", "all"):
        raise UsageError(f"The reference cannot be {reference!r}: write some or all.")
    plan = Plan(answer=answer, seed=abs(seed)) if probes else None
    task, decoding = parse_task(answer), Decoding(new_tokens, decode)
    with (
        open_testbed(model, on, at_least=1, seed=seed, isolate=isolate, timeout=timeout) as testbed,
        drafting(path) as draft,
        Writer(draft) as writer,
    ):
        if len(testbed.backends) > 1 or testbed.backends[0].is_recording:
            raise UsageError("A recording is of one backend that runs here: give one --on, and no recording.")
        earlier = recording_at(inputs)
        searchable = isinstance(inputs, Tensor | str | os.PathLike) and not earlier
        if plan and (not searchable or are_prompts(inputs, testbed.model.text)):
            raise UsageError("Probes are made from images or arrays, as a path or one tensor: drop probes.")
        count = min(defaults.PROBES if probes is True else probes, limit or 2**62)
        found = list(_new_probes(testbed, inputs, plan, count, writer)) if plan else []
        prepared = prepare(
            testbed, as_searched(inputs, testbed.model, limit) if plan else inputs, limit, task, decoding
        )
        recorder = Recorder(testbed, writer, judge_all=reference == "all")
        with compared(testbed, prepared, recorder) as loop:
            recorder.listening = False
            found += _earlier_probes(earlier, loop.samples, writer) if earlier else []
            taped = [
                replace(probe, outputs=writer.put_all(output.leaves))
                for probe, call in found
                for output in loop.sides.run(Batch.of(call, probe.index)).values()
            ]
            result, (side,) = loop.result(), loop.results().values()
        stored_answer = earlier.manifest.answer if earlier and answer == "auto" else storable_name(task)
        writer.finish(recorder.manifest(prepared, side, stored_answer, taped))
    notes = list(result.notes)
    if len(taped) < min(count, result.samples):
        notes.append(f"Only {len(taped)} samples reached the boundary.")
    return Record(testbed.model.name, str(path), result.samples, len(taped), side, result.nan_samples, notes)


def _new_probes(
    testbed: Testbed, inputs: object, plan: Plan, count: int, writer: Writer
) -> Iterator[tuple[StoredProbe, Call]]:
    search = search_testbed(testbed, open_samples(inputs, None, testbed.model, count), plan, arena=BoundaryTarget)
    if search.problem:
        raise CannotRun(f"No probes could be made. {search.summary}")
    for each in search.chimeras:
        # As in the search, a sample is its own neighbours in a backend's batch.
        call = Call((testbed.model.prepare(each.input[None]),)).take([0] * testbed.backends[0].options.get("batch", 1))
        pixels, original, stored = writer.put(each.input), writer.put(each.original), store_call(writer, call)
        yield StoredProbe(each.index, each.name, pixels, original, each.change, each.passes, stored, {}), call


def _earlier_probes(earlier: Recording, samples: int, writer: Writer) -> Iterator[tuple[StoredProbe, Call]]:
    for probe in (each for each in earlier.manifest.probes if each.index < samples):
        call, pixels, original = earlier.read_call(probe.call), earlier.get(probe.input), earlier.get(probe.original)
        yield (
            replace(probe, input=writer.put(pixels), original=writer.put(original), call=store_call(writer, call)),
            call,
        )
