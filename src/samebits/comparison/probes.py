"""Run a recording's probes on the other backends. One on which the answers differ is a chimera."""

from dataclasses import replace

import torch

from samebits import progress, trees
from samebits.backends.recording import Probe
from samebits.comparison.criteria.rounding import Seen
from samebits.comparison.replay import RecordedWitness
from samebits.comparison.results import Chimera, Comparison
from samebits.comparison.session import Session
from samebits.comparison.tally import comparable
from samebits.comparison.witness import Witness
from samebits.inputs.call import Call
from samebits.results import Rate
from samebits.tasks.answers import Answer, parse_answer


def result_with_probes(session: Session) -> Comparison:
    """Probes are judged as further samples are, but an answer that changes on one is not among the flips."""
    held = {
        witness: {witness.recording.read_call(probe.call).digest: probe for probe in witness.recording.manifest.probes}
        for witness in session.witnesses
        if isinstance(witness, RecordedWitness) and witness.running
    }
    owners = {key: (witness, probe) for witness, probes in held.items() for key, probe in probes.items()}
    near = {key: each for key, each in owners.items() if each[1].index < session.samples}
    shared = [key for key in near if all(key in probes for probes in held.values())]
    if not near or not all(witness.running for witness in session.witnesses):
        return session.result()
    chimeras = []
    with progress.task("Replaying probes", len(shared)) as advance:
        for number, key in enumerate(shared):
            recorded = {witness: probes[key] for witness, probes in held.items()}
            chimeras += _replay(session, *near[key], recorded, session.samples + number)
            advance(1)
    result, notes = session.result(), []
    if result.verdict in ("fault", "inconclusive"):
        return replace(result, notes=[*result.notes, f"Samples from {session.samples:,} on are the recorded probes."])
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
    session: Session, owner: RecordedWitness, probe: Probe, recorded: dict[RecordedWitness, Probe], sample: int
) -> list[Chimera]:
    recording = owner.recording
    call = recording.read_call(probe.call)

    def observe() -> dict[Witness, Seen]:
        seen = {
            witness: witness.seen(witness.recording.get_all(recorded[witness].outputs), {})
            if isinstance(witness, RecordedWitness)
            else witness.observe(call, None, sample)
            for witness in session.witnesses
        }
        paths = list(probe.outputs)
        return {key: replace(each, outputs=trees.align(each.outputs, paths)) for key, each in seen.items() if each}

    with recording.reading():
        rule = parse_answer(recording.manifest.answer)
        rule = rule if rule and rule.kind == "threshold" else Answer("argmax")
    seen = observe()
    session.weigh(call, seen, [sample] * call.samples, torch.zeros(1, dtype=torch.bool))
    answers = _answers(rule, seen, call)
    if len(set(answers.values())) < 2 or _answers(rule, observe(), call) != answers:
        return []
    pixels, original = recording.get(probe.input), recording.get(probe.original)
    return [Chimera(probe.index, probe.name, pixels, original, answers, probe.change, probe.passes)]


def _answers(rule: Answer, seen: dict[Witness, Seen], call: Call) -> dict[str, int | str]:
    first = next(iter(seen.values())).outputs
    usable = all(comparable(first, each.outputs) for each in seen.values()) and first
    if not usable or not all(each.ndim and each.numel() for each in first.values()):
        return {}
    return {each.side: int(rule.of(each.outputs, dict, call.samples)[0, 0]) for each in seen.values()}
