"""A pass means that numbers were judged: NaN and the infinities clear nothing."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends.backend import Backend
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Doubt, Finding, Findings
from samebits.comparison.results import Fault
from samebits.tasks.plain import is_integer
from samebits.tasks.task import by_sample


class FiniteCriterion(Criterion):
    def __init__(self, backends: Mapping[str, Backend], findings: Findings) -> None:
        super().__init__(backends, findings)
        self.nan_samples: set[int] = set()
        """Those with finite inputs on which every backend gave NaN, or no finite number."""
        self._has_number: dict[str, bool] = {}
        self._lost: dict[str, Fault] = {}

    def judge(self, case: Case) -> Iterator[Finding]:
        rows, samples = len(case.notable), case.batch.samples
        everywhere = torch.ones(rows, dtype=torch.bool)
        first = case.seen.get(next(iter(self.backends)))
        for label, seen in case.seen.items():
            finite = {path: floats.real(values).isfinite() for path, values in seen.outputs.items() if values.numel()}
            self._has_number |= {path: self._has_number.get(path) or bool(mask.any()) for path, mask in finite.items()}
            if not (broken := [path for path, mask in finite.items() if not mask.all()]):
                everywhere.fill_(False)
                continue
            numbers = any_by_row((finite[path] for path in finite if not is_integer(seen.outputs[path])), rows)
            everywhere &= any_by_row((seen.outputs[path].isnan() for path in broken), rows) | ~numbers
            for path in broken:
                if first is None or path not in first.outputs or label in self._lost:
                    continue
                validated = floats.real(first.outputs[path]).isfinite()
                if (
                    validated.shape == finite[path].shape
                    and (lost := any_by_row([validated & ~finite[path]], rows)).any()
                ):
                    sample, name = samples[int(lost.byte().argmax())], trees.output_name(path)
                    message = f"NaN or infinity in {name} of sample {sample}, where the validated backend is finite"
                    self._lost[label] = Fault(label, "nonfinite", message, sample, path)
        if everywhere.any():
            excused = nonfinite_rows(case.batch.call.tensors, rows)
            self.nan_samples |= {samples[row] for row in (everywhere & ~excused).nonzero().flatten().tolist()}
        return iter(())

    def conclude(self) -> Iterator[Finding | str]:
        # These come last, since the reference names a fault better where it has one.
        if self.findings.is_open(next(iter(self.backends))):
            yield from (fault for label, fault in self._lost.items() if self.findings.is_open(label))
        empty = [path for path, has_number in self._has_number.items() if not has_number]
        if empty or not self._has_number:
            what = f"the output {empty[0]} holds no" if len(empty) < len(self._has_number) else "no output holds a"
            reason = f"{what} finite number: give inputs on which the model works, and return its tensors."
            yield from (Doubt(label, reason) for label in self.backends)
        if self.nan_samples:
            yield (
                f"Every backend gave NaN, or no finite number, from finite inputs on {len(self.nan_samples):,} "
                f"samples, first on sample {min(self.nan_samples)}."
            )


def any_by_row(masks: Iterable[Tensor], rows: int) -> Tensor:
    found = torch.zeros(rows, dtype=torch.bool)
    for mask in masks:
        found |= by_sample(mask.to_dense().cpu(), rows).any(1)
    return found


def nonfinite_rows(tensors: trees.Leaves, rows: int) -> Tensor:
    return any_by_row((~floats.real(values).isfinite() for values in tensors.values()), rows)
