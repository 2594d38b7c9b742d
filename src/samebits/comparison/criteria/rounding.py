"""Judge chosen samples against the float64 reference, with one judge for each precision in play."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samebits import floats
from samebits.backends.backend import Backend
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.criteria.judge import ReferenceJudge, Ruling
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.findings import Checked, Doubt, Finding, Findings
from samebits.comparison.results import Fault
from samebits.comparison.sampling import Sampler
from samebits.execution.local import asked_dtype
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.models.weights import Holding
from samebits.reference.envelope import Envelope
from samebits.reference.limits import OVERALL_FACTOR
from samebits.reference.model import NoReference, Reference

_ROWS_AT_ONCE = 2**20
"""In input elements. Judging more rows together takes more simulated runs and more memory."""
_CHAOTIC = (
    "rounding alone moves this model's outputs as far as their own size, so a fault could not be told from it: "
    "raise the precision with dtype=."
)
Gaps = Mapping[tuple[str, str], Tensor]


class RoundingCriterion(Criterion):
    """Each pair of backends chooses its own samples, so that a noisy pair cannot crowd out another's fault."""

    def __init__(
        self,
        backends: Mapping[str, Backend],
        findings: Findings,
        model: Model,
        holding: Holding,
        seed: int,
        judge_all: bool = False,
    ) -> None:
        super().__init__(backends, findings)
        self._model, self._holding, self._seed, self._judge_all = model, holding, seed, judge_all
        self._judges: dict[tuple[torch.dtype, float], ReferenceJudge] = {}
        self._samplers: dict[tuple[str, str], Sampler] = {}
        self._differing, self._bounded = set[str](), dict[str, bool]()
        self._stage, self._cleared_before = "", dict[str, set[int]]()

    def judge_of(self, label: str, call: Call) -> ReferenceJudge:
        backend = self.backends[label]
        own = asked_dtype(replace(backend, options={}), self._model, call)
        working = own if backend.is_quantised else asked_dtype(backend, self._model, call)
        key = working, floats.TF32_EPSILON if backend.options.get("tf32") else 0.0
        if key not in self._judges:
            reference = Reference(self._model.module, None if working == own else working, *key, self._holding)
            self._judges[key] = ReferenceJudge(reference, self._seed)
        return self._judges[key]

    @property
    def _splittable(self) -> bool:
        return all(judge.splittable for judge in self._judges.values())

    def judge(self, case: Case) -> Iterator[Finding]:
        if case.stage != self._stage:
            # Other kernels run now, so what was judged so far says nothing about them.
            self._stage, self._samplers = case.stage, {}
            self._cleared_before = {label: set(self.findings.errors(label)) for label in self.backends}
        call, notable = case.batch.call, case.notable
        for label, seen in case.again.items():
            try:
                self.judge_of(label, call).require_repeatable(call)
            except NoReference as reason:
                yield Doubt(label, str(reason))
            yield from self._rule(case, {label: seen}, None)
        gaps = case.gaps or {("", ""): torch.zeros(len(notable), dtype=torch.float64)}
        if not self._splittable or any(seen.effects for seen in case.seen.values()):
            gaps, notable = _as_one(gaps), notable.any(0, keepdim=True)
        for pair in gaps.keys() - self._samplers.keys():
            quantised = any(self.backends[label].is_quantised for label in pair if label)
            self._samplers[pair] = Sampler(self._seed, len(gaps), quantised)
        samplers = self._samplers
        for pair, gap in case.gaps.items():
            self._differing.update(pair if gap.any() else ())
            if min(self.judge_of(label, call).reference.working.itemsize for label in pair) <= 2:
                samplers[pair].watch(case.seen[pair[0]].outputs, case.seen[pair[1]].outputs, call.samples)
        done = sorted({row for pair in gaps for row in samplers[pair].urgent(gaps[pair], notable)})
        yield from self._rule_rows(case, done, gaps)
        # Skip random reference checks when the outputs match a recording: they were made when it was recorded.
        matches = any(self.backends[label].is_recording for label in case.seen) and not any(
            map(Tensor.any, gaps.values())
        )
        if matches or (done and not self._splittable):
            return
        spent = sum(judge.reference.work for judge in self._judges.values())
        further = {row for pair in gaps for row in samplers[pair].further(gaps[pair], notable, done, spent)}
        rest = [row for row in range(len(notable)) if row not in done and (self._judge_all or row in further)]
        step = max(1, _ROWS_AT_ONCE * call.samples // max(1, sum(map(torch.numel, call.tensors.values()))))
        for start in range(0, len(rest), step):
            yield from self._rule_rows(case, rest[start : start + step], gaps)
            if not self._splittable:
                return

    def _rule_rows(self, case: Case, rows: list[int], gaps: Gaps) -> Iterator[Finding]:
        if not rows:
            return
        whole = len(rows) == len(next(iter(gaps.values())))
        before = {judge: judge.reference.work for judge in self._judges.values()}
        yield from self._rule(case, case.seen, None if whole else rows)
        work = sum(
            judge.reference.last_work for judge in self._judges.values() if judge.reference.work != before.get(judge)
        )
        judged = {pair: gap[rows] for pair, gap in gaps.items()} if whole or self._splittable else _as_one(gaps)
        for pair, gap in judged.items():
            self._samplers[pair].record(gap, work / len(gap))

    def _rule(self, case: Case, seen: Mapping[str, Seen], rows: list[int] | None) -> Iterator[Finding]:
        """Judge every backend that could still pass."""
        call, samples = case.batch.call, case.batch.samples
        groups: dict[ReferenceJudge, list[str]] = {}
        for label in filter(self.findings.is_open, seen):
            groups.setdefault(self.judge_of(label, call), []).append(label)
        rulings: list[tuple[str, Ruling, Sequence[int]]] = []
        for judge, labels in groups.items():
            try:
                found = judge.rule(call, [seen[label] for label in labels], rows, samples[: call.samples])
            except NoReference as reason:
                yield from (Doubt(label, str(reason)) for label in labels)
                continue
            judged = [samples[row] for row in rows] if rows is not None and judge.splittable else samples
            rulings += [(label, ruling, judged) for label, ruling in zip(labels, found, strict=True)]
        alike = all(ruling.only_padding for _, ruling, _ in rulings)
        for label, ruling, judged in rulings:
            errors = ruling.errors * len(judged) if call.whole else ruling.errors
            yield Checked(label, dict(zip(judged, errors, strict=False)), ruling.envelope, ruling.stepped)
            if ruling.envelope:
                self._bounded[label] = self._bounded.get(label) or not _is_chaotic(ruling.envelope)
            if ruling.fault and not alike:
                yield self._placed(ruling.fault, case)

    def _placed(self, fault: Fault, case: Case) -> Fault:
        if parts := case.batch.parts:
            sample = parts.get((fault.output or "").partition(".")[0])
            message = fault.message.replace(f" of sample {fault.sample}", "").replace(
                "output call ", "the output of call "
            )
            return replace(fault, message=message, sample=sample)
        if not case.stage:
            return fault
        # Only a sample that passed the reference in the earlier pass shows that this one is to blame.
        where = "only" if fault.sample in self._cleared_before[fault.side] else "seen"
        return replace(fault, message=f"{fault.message} ({where} in {case.stage})")

    def conclude(self) -> Iterator[Finding | str]:
        yield from (Doubt(label, _CHAOTIC) for label in self._differing if not self._bounded.get(label, True))
        if any(judge.lost_input_writes for judge in self._judges.values()):
            yield "The model writes to its inputs, and an exported graph does not: do not rely on that write."


def _is_chaotic(envelope: Envelope) -> bool:
    """Whether outputs of zero would lie within it. A choice among ties moves values far too, and is judged apart."""
    spreads = [
        spread for spread in envelope.spreads.values() if spread.truth.is_floating_point() and spread.truth.numel()
    ]
    if envelope.truth.events.chooses or not (envelope.runs and spreads):
        return False
    sizes = ([float(part.nan_to_num(0, 0, 0).norm()) for part in (spread.truth, spread.typical)] for spread in spreads)
    return all(0 < size < OVERALL_FACTOR * noise for size, noise in sizes)


def _as_one(gaps: Gaps) -> Gaps:
    """For a call whose samples cannot be judged apart."""
    return {pair: gap.amax(0, keepdim=True) for pair, gap in gaps.items()}
