"""One comparison, fed a call at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends.backend import Backend
from samebits.comparison.changes import changes
from samebits.comparison.court import Court
from samebits.comparison.criteria.rounding import Seen
from samebits.comparison.replay import RecordedWitness
from samebits.comparison.results import Comparison, Pair, SideResult, Verdict
from samebits.comparison.stored_court import StoredCourt
from samebits.comparison.tally import Tally, comparable
from samebits.comparison.witness import Witness, same_observation
from samebits.execution.lineup import Lineup
from samebits.inputs.call import Call
from samebits.tasks import answers
from samebits.tasks.answers import Answer


def _summon(backend: Backend, lineup: Lineup) -> Witness:
    return (RecordedWitness if backend.recording else Witness)(backend, lineup)


@dataclass(frozen=True)
class Hearing:
    """Who stands for each backend, and whether every sample gets the reference."""

    summon: Callable[[Backend, Lineup], Witness] = _summon
    judge_all: bool = False


USUAL = Hearing()


class Session:
    def __init__(self, lineup: Lineup, answer: Answer | None, seed: int, hearing: Hearing = USUAL) -> None:
        known = answer is not None and answer.kind == "auto" and lineup.model.answer
        self._lineup, self._answer = lineup, answers.parse_answer(known) if known else answer
        self.witnesses = [hearing.summon(backend, lineup) for backend in lineup.backends]
        self.tallies = {witness: Tally() for witness in self.witnesses[1:]}
        self._recorded = [each for each in self.witnesses if isinstance(each, RecordedWitness)]
        model = lineup.model
        self.court = (
            Court(model, seed, hearing.judge_all) if lineup.has_model else StoredCourt(model, seed, self.witnesses)
        )
        self._embeddings: dict[Witness, list[Tensor]] = {witness: [] for witness in self.witnesses}
        self._nan_samples: set[int] = set()
        self._templates: dict[str, Any] = {}
        self._saw_a_number = False
        self.samples = 0

    @property
    def running(self) -> bool:
        """A backend whose recording has dropped out has nothing left to be compared with."""
        return sum(witness.running for witness in self.witnesses) > (
            self.samples and not all(each.running for each in self._recorded)
        )

    def add(self, call: Call, sizes: Sequence[int] | None = None) -> None:
        """`sizes` are those of the calls that were joined to make this one."""
        samples = range(self.samples, self.samples + call.samples)
        if seen := self.observe(call, sizes, samples):
            if not self.samples:
                for witness, again in self.repeat(call, sizes, seen).items():
                    self.court.rule(call, {witness: again}, None, samples)
            self.weigh(call, seen, samples, self._add_answers(call, seen, samples))
            self.samples += call.samples

    def observe(self, call: Call, sizes: Sequence[int] | None, samples: Sequence[int]) -> dict[Witness, Seen]:
        """What each backend that still runs gives, with the outputs named as the first one names them."""
        seen = {witness: each for witness in self.witnesses if (each := witness.observe(call, sizes, samples[0]))}
        paths = list(next(iter(seen.values())).outputs) if seen else []
        return {witness: replace(each, outputs=trees.align(each.outputs, paths)) for witness, each in seen.items()}

    def repeat(self, call: Call, sizes: Sequence[int] | None, seen: dict[Witness, Seen]) -> dict[Witness, Seen]:
        """Run the call again. Returns the second runs that gave other bits, which need judging too."""
        differing = {}
        for witness, first in seen.items():
            if again := witness.observe(call, sizes, 0):
                again = replace(again, outputs=trees.align(again.outputs, first.outputs))
                witness.repeatable = same_observation(first, again)
                if not witness.repeatable:
                    self.court.doubt_if_random(call, witness)
                    differing[witness] = again
        return differing

    def weigh(self, call: Call, seen: dict[Witness, Seen], samples: Sequence[int], flipped: Tensor) -> None:
        """Measure how far the backends are apart, and send the samples that matter to the reference."""
        rows = _rows(call, seen)
        scores, first = torch.zeros(rows, dtype=torch.float64), seen.get(self.witnesses[0])
        for witness, tally in self.tallies.items():
            if first and witness in seen:
                scores = scores.maximum(tally.add_outputs(first.outputs, seen[witness].outputs, rows))
                kinds = ("input", "buffer") if first.writes_inputs and seen[witness].writes_inputs else ("buffer",)
                left = (
                    {path: values for path, values in each.effects.items() if path.startswith(kinds)}
                    for each in (first, seen[witness])
                )
                effects = Tally()
                scores = scores.maximum(effects.add_outputs(next(left), next(left), 1))
                tally.identical &= effects.identical
        notable = self._add_nans(call, seen, samples) | flipped
        if any(each.effects for each in seen.values()):
            scores, notable = scores.amax(0, keepdim=True), notable.any(0, keepdim=True)
        self.court.hear(call, seen, scores, notable, samples)
        for witness in self._recorded:
            if witness.fault and witness.running and self._lineup.has_model:
                witness.question_fault(self.court.judge_of(witness, call))

    def _add_nans(self, call: Call, seen: dict[Witness, Seen], samples: Sequence[int]) -> Tensor:
        """Returns the rows with a NaN or an infinity, where backends may be wrong together."""
        rows = _rows(call, seen)
        everywhere, anywhere = torch.ones(rows, dtype=torch.bool), torch.zeros(rows, dtype=torch.bool)
        for each in seen.values():
            self._saw_a_number |= any(not values.isnan().all() for values in each.outputs.values())
            everywhere &= _any_per_row([values.isnan() for values in each.outputs.values()], rows)
            anywhere |= _any_per_row([~values.isfinite() for values in each.outputs.values()], rows)
        if everywhere.any():
            excused = _any_per_row([~values.isfinite().cpu() for values in call.tensors.values()], rows)
            self._nan_samples |= {samples[row] for row in (everywhere & ~excused).nonzero().flatten().tolist()}
        return anywhere

    def _add_answers(self, call: Call, seen: dict[Witness, Seen], samples: Sequence[int]) -> Tensor:
        """Returns the rows whose answer changed."""
        rows = _rows(call, seen)
        flipped, model = torch.zeros(rows, dtype=torch.bool), next(iter(seen.values())).outputs
        if self._answer is not None and self._answer.kind == "auto":
            self._answer = answers.guess_answer(model, rows if call.rows else None)
        answer, first = self._answer, self.witnesses[0]
        usable = {witness: each.outputs for witness, each in seen.items() if model and comparable(model, each.outputs)}
        if answer is None or not usable:
            return flipped
        if answer.kind == "neighbours":
            for witness, outputs in usable.items():
                self._embeddings[witness].append(answers.embeddings(outputs, rows))
            return flipped
        given = {witness: answer.of(each, self._structure(call, each), rows) for witness, each in usable.items()}
        for witness, each in given.items():
            if call.labels is not None and rows == call.samples and answer.kind != "integers":
                right = answer.correct(each, call.labels)
                witness.right += 0 if right is None else int(right.sum())
                witness.labelled += 0 if right is None else rows
            if first in given and witness is not first:
                flipped |= self.tallies[witness].add_answers(given[first], each, samples)
                if (margins := answer.margin(usable[first], rows)) is not None:
                    self.tallies[witness].add_margins(margins, *(answers.scores(usable[w]) for w in (first, witness)))
        return flipped

    def _structure(self, call: Call, outputs: trees.Leaves) -> Any:
        def structure() -> Any:
            if call.form not in self._templates:
                self._templates[call.form] = self._lineup.check_input(call)
            return trees.rebuild(self._templates[call.form], outputs.values())

        return structure

    def result(self) -> Comparison:
        first = self.witnesses[0]
        nearest = {key: answers.nearest_neighbours(torch.cat(each)) for key, each in self._embeddings.items() if each}
        # With fewer than three samples, each has only one possible neighbour.
        unanswered = self._answer is None or (self._answer.kind == "neighbours" and self.samples < 3)
        for witness, tally in self.tallies.items():
            if first in nearest and witness in nearest and len(nearest[first]) == len(nearest[witness]):
                if not unanswered:
                    tally.add_answers(nearest[first][:, None], nearest[witness][:, None], range(self.samples))
                # For unit vectors this equals 1 - cosine, without the cancellation.
                gaps = torch.cat(self._embeddings[first]) - torch.cat(self._embeddings[witness])
                tally.max_cosine = float(gaps.square().sum(1).max()) / 2
        for witness in self.witnesses:
            if witness.running and not self._saw_a_number:
                witness.doubt = witness.doubt or "no output holds a number: return tensors that are not all NaN."
            if witness.by_answers and unanswered:
                remedy = "give three samples or more" if self._answer else "set answer"
                witness.doubt = witness.doubt or f"int8 is judged by its answers, and none is known: {remedy}."
        sides = {witness: witness.result() for witness in self.witnesses}
        pairs = [
            replace(
                _pair(sides[first], sides[witness], Tally() if first.dismissed or witness.dismissed else tally),
                changes=changes(first, witness, sides),
            )
            for witness, tally in self.tallies.items()
        ]
        answer = self._answer.name if self._answer and self._answer.kind != "auto" else None
        return Comparison(
            self._lineup.model.name, self.samples, answer, pairs, sorted(self._nan_samples), self._notes()
        )

    def _notes(self) -> list[str]:
        notes = [caveat] if (caveat := self._lineup.model.caveat) else []
        if self._nan_samples:
            notes.append(
                f"Every backend gave NaN from finite inputs on {len(self._nan_samples):,} samples, "
                f"first on sample {min(self._nan_samples)}."
            )
        judged = max(sum(sample < self.samples for sample in witness.errors) for witness in self.witnesses)
        if 0 < judged < self.samples:
            which = "those that differed most, the changed ones and a random few"
            if len(self.witnesses) == 1 or not self._lineup.has_model:
                which = "those that were chosen for the recording"
            notes.append(f"The float64 reference ran on {judged:,} of {self.samples:,} samples: {which}.")
        for recording in (each.recording for each in self._recorded if each.running):
            if self.samples < recording.samples and all(each.running for each in self.witnesses):
                notes.append(
                    f"Only the first {self.samples:,} of {recording.samples:,} samples in {recording} were compared."
                )
        if self._answer and self._answer.assumed and not self._lineup.model.classes:
            what = "the argmax of the output" if self._answer.kind == "argmax" else "the integer outputs"
            notes.append(f"The answer is taken to be {what}; set answer (--answer) if it is not.")
        if any(judge.lost_input_writes for judge in self.court.judges.values()):
            notes.append("The model writes to its inputs, and an exported graph does not: do not rely on that write.")
        for witness in self.witnesses:
            if witness.by_answers:
                notes.append(f"{witness.backend.label} is declared int8, so only its answers were judged.")
            if witness.repeatable is False and not witness.doubt:
                notes.append(f"{witness.backend.label} gave other bits when it ran the same call again.")
        return notes


def _rows(call: Call, seen: dict[Witness, Seen]) -> int:
    """The call's samples if every output has a row for each, and otherwise one."""
    outputs = (values for each in seen.values() for values in each.outputs.values())
    return call.samples if all(values.shape[:1] == (call.rows,) for values in outputs) else 1


def _any_per_row(masks: list[Tensor], rows: int) -> Tensor:
    found = torch.zeros(rows, dtype=torch.bool)
    for mask in map(floats.real, masks):
        if mask.numel():
            found |= mask.reshape(rows if mask.shape[:1] == (rows,) else 1, -1).any(1)
    return found


def _pair(first: SideResult, second: SideResult, tally: Tally) -> Pair:
    verdict: Verdict = "identical" if tally.identical else "rounding"
    if first.fault or second.fault:
        verdict = "fault"
    elif first.doubt or second.doubt:
        verdict = "inconclusive"
    return Pair(
        first,
        second,
        verdict,
        sorted(tally.flips),
        tally.flip_rate,
        tally.at_risk,
        tally.distances,
        list(tally.margins),
        list(tally.differences),
        tally.max_cosine,
    )
