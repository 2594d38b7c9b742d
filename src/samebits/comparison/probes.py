"""Run a recording's probes on the other backends. One on which the answers differ is a chimera."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from samebits import progress
from samebits.comparison.loop import ComparisonLoop
from samebits.comparison.results import Chimera, Comparison
from samebits.comparison.statistics import comparable
from samebits.recordings.format import Recording, StoredProbe
from samebits.results import Rate
from samebits.tasks.classification import Classification
from samebits.tasks.driving import Batch, Output, Outputs, ToJudge
from samebits.tasks.table import parse_task
from samebits.tasks.task import Task


def result_with_probes(loop: ComparisonLoop, recordings: Mapping[str, Recording]) -> Comparison:
    """Probes are judged as further samples are, but an answer that changes on one is not among the flips."""
    held = {
        label: {recording.read_call(probe.call).digest: probe for probe in recording.manifest.probes}
        for label, recording in recordings.items()
    }
    near = {key: label for label, probes in held.items() for key, probe in probes.items() if probe.index < loop.samples}
    shared = [key for key in near if all(key in probes for probes in held.values())]
    if not near or not all(map(loop.sides.is_running, loop.sides.labels)):
        return loop.result()
    chimeras = []
    with progress.task("Replaying probes", len(shared)) as advance:
        for number, key in enumerate(shared):
            recorded = {label: Output(recordings[label].get_all(probes[key].outputs)) for label, probes in held.items()}
            chimeras += _replay(loop, recordings[near[key]], held[near[key]][key], recorded, loop.samples + number)
            advance(1)
    result, notes = loop.result(), []
    if result.verdict in ("fault", "inconclusive"):
        return replace(result, notes=[*result.notes, f"Samples from {loop.samples:,} on are the recorded probes."])
    rate = Rate.of(len(chimeras), len(shared)) if shared else None
    if rate:
        notes.append(f"Chimeras: the answers differ on {rate.count:,} of {rate.total:,} recorded probes.")
    if len(shared) < len(near):
        notes.append(
            f"{len(near) - len(shared):,} probes are not in every recording: "
            "to record the same ones elsewhere, give the first recording as INPUTS."
        )
    return replace(result, chimeras=chimeras, probes=rate, notes=[*result.notes, *notes])


def _replay(
    loop: ComparisonLoop, recording: Recording, probe: StoredProbe, recorded: Outputs, sample: int
) -> list[Chimera]:
    call, sides = recording.read_call(probe.call), loop.sides
    batch = Batch(call, [sample] * call.samples)

    def observe() -> Outputs:
        found = recorded | sides.run(batch, [label for label in sides.labels if label not in recorded])
        return sides.aligned({label: found[label] for label in sides.labels if label in found})

    with recording.reading():
        tasks = parse_task(recording.manifest.answer), parse_task(recording.manifest.task or "auto"), Classification()
    task, outputs = next(task for task in tasks if task.has_margin), observe()
    loop.judge(ToJudge(batch, outputs))
    answers = _answers(task, outputs)
    if len(set(answers.values())) < 2 or _answers(task, observe()) != answers:
        return []
    pixels, original = recording.get(probe.input), recording.get(probe.original)
    return [Chimera(probe.index, probe.name, pixels, original, answers, probe.change, probe.passes)]


def _answers(task: Task, outputs: Outputs) -> dict[str, int | str]:
    """Each backend's class at the first decision on which they differ."""
    first = next(iter(outputs.values())).leaves
    usable = first and all(comparable(first, output.leaves) for output in outputs.values())
    if not usable or not all(values.ndim and values.numel() for values in first.values()):
        return {}
    classes = torch.stack([task.answers(output.leaves)[0].flatten().long() for output in outputs.values()])
    return dict(zip(outputs, classes[:, (classes != classes[0]).any(0).byte().argmax()].tolist(), strict=True))
