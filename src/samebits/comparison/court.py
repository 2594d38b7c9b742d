"""Put each call's chosen samples before the judge of each precision in play."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samebits import floats
from samebits.comparison.criteria.rounding import Judge, Ruling, Seen
from samebits.comparison.sampling import Sampler
from samebits.comparison.witness import Witness
from samebits.execution.local import asked_dtype
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.reference.model import NoReference, Reference

_ROWS_AT_ONCE = 2**20
"""In input elements. Judging more rows together takes more simulated runs and more memory."""


class Court:
    def __init__(self, model: Model, seed: int, judge_all: bool = False) -> None:
        self._model = model
        self._seed, self._judge_all = seed, judge_all
        self._sampler = Sampler(seed)
        self.judges: dict[tuple[torch.dtype, float], Judge] = {}

    def start_afresh(self) -> None:
        """The next calls run other kernels, so what was judged so far says nothing about them."""
        self._sampler = Sampler(self._seed)

    def judge_of(self, witness: Witness, call: Call) -> Judge:
        backend = witness.backend
        own = asked_dtype(replace(backend, options={}), self._model, call)
        working = own if witness.by_answers else asked_dtype(backend, self._model, call)
        key = working, floats.TF32_EPSILON if backend.options.get("tf32") else 0.0
        if key not in self.judges:
            reference = Reference(self._model.module, None if working == own else working, *key)
            self.judges[key] = Judge(reference, self._seed)
        return self.judges[key]

    def hear(
        self, call: Call, seen: dict[Witness, Seen], scores: Tensor, notable: Tensor, samples: Sequence[int]
    ) -> None:
        """`scores` and `notable` have one entry for each row, or one for a call that cannot be split."""
        if len(scores) < call.samples or not all(judge.splittable for judge in self.judges.values()):
            scores, notable = scores.amax(0, keepdim=True), notable.any(0, keepdim=True)
        done = self._sampler.urgent(scores, notable)
        if self._try(call, seen, done, scores, samples):
            return
        # Bits that all equal a recording's had their random few when it was made.
        if not scores.any() and any(witness.backend.recording for witness in seen):
            return
        spent = sum(each.reference.work for each in self.judges.values())
        everything = [row for row in range(len(scores)) if row not in done]
        rest = everything if self._judge_all else self._sampler.further(scores, notable, done, spent)
        size = sum(each.numel() for each in call.tensors.values()) // call.samples
        step = max(1, _ROWS_AT_ONCE // max(1, size))
        for start in range(0, len(rest), step):
            if self._try(call, seen, rest[start : start + step], scores, samples):
                return

    def _try(
        self, call: Call, seen: dict[Witness, Seen], rows: list[int], scores: Tensor, samples: Sequence[int]
    ) -> bool:
        """Returns whether that covered the whole call."""
        if not rows:
            return False
        whole = len(rows) == len(scores)
        work = self.rule(call, seen, None if whole else rows, samples)
        if not whole and not all(judge.splittable for judge in self.judges.values()):
            self._sampler.record(scores.amax(0, keepdim=True), work)
            return True
        self._sampler.record(scores[rows], work / len(rows))
        return whole

    def rule(self, call: Call, seen: dict[Witness, Seen], rows: list[int] | None, samples: Sequence[int]) -> float:
        """Judge every backend that is not yet at fault or in doubt. Returns the work of one reference pass."""
        groups: dict[Judge, list[Witness]] = {}
        for witness in seen:
            if not (witness.fault or witness.doubt):
                groups.setdefault(self.judge_of(witness, call), []).append(witness)
        heard: list[tuple[Witness, Ruling, list[int]]] = []
        for judge, witnesses in groups.items():
            try:
                rulings = judge.rule(call, [seen[each] for each in witnesses], rows, samples)
            except NoReference as reason:
                for witness in witnesses:
                    witness.doubt = str(reason)
                continue
            judged = rows if rows is not None and judge.splittable else range(call.samples)
            for witness, ruling in zip(witnesses, rulings, strict=True):
                heard.append((witness, ruling, [samples[row] for row in judged]))
        alike = all(ruling.only_padding for _, ruling, _ in heard)
        for witness, ruling, indices in heard:
            witness.hear(replace(ruling, fault=None) if alike else ruling, indices)
        return sum(judge.reference.last_work for judge in groups)

    def doubt_if_random(self, call: Call, witness: Witness) -> None:
        try:
            self.judge_of(witness, call).require_repeatable(call)
        except NoReference as reason:
            witness.doubt = str(reason)
