"""The faults that a quantised backend's outputs alone can show. For an opaque callable, there is no other check."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits import floats, progress, trees
from samebits.backends.backend import Backend
from samebits.backends.eager import Eager
from samebits.comparison.coarsest import simulate
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Doubt, Finding, Findings, NotCheckable, Void
from samebits.comparison.following import Following, counted
from samebits.comparison.results import Fault
from samebits.comparison.statistics import comparable
from samebits.errors import brief
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.models.weights import SMALL, Holding, weight_bytes
from samebits.tasks.driving import Batch
from samebits.tasks.plain import is_integer
from samebits.tasks.task import Task

FACTOR = 4
"""How many times the simulation's error, in root mean square, an output may have."""
_FINEST = 0.003
"""The relative error of 7 bits on values that use their range, even where the simulation happened to be exact."""
_GAIN_ALLOWED = {"int8": 0.2, "fp8": 0.2, "int4": 0.4}
_TOO_FEW = (
    "these samples are too few or too alike to tell whether its outputs still follow the input: "
    "give more, on which the model's outputs differ."
)
_ONLY_GROSS = "samebits cannot open its layers, so only gross faults can show."
_NO_FLOAT_MODEL = "The model is itself quantised, so only gross faults can show: name the float one as MODEL."


@dataclass
class _Totals:
    """One backend's differences from the float model, in one stage."""

    following: dict[str, Following] = field(default_factory=lambda: defaultdict(Following))
    squares: dict[str, Tensor] = field(default_factory=dict)
    """For each output, the sums of squares of its error and of the model's values."""
    first: Call | None = None
    worst: tuple[float, Call | None] = 0.0, None
    """The samples with the largest error. They are simulated only if the first ones do not explain it."""


class GrossCriterion(Criterion):
    """It concludes last, since the checks that open a backend say more about a fault."""

    def __init__(
        self,
        backends: Mapping[str, Backend],
        findings: Findings,
        model: Model,
        holding: Holding,
        opened: Collection[str],
    ) -> None:
        super().__init__(backends, findings)
        self._model, self._holding, self._opened = model, holding, opened
        # A recording was judged where it ran.
        labels = (label for label, backend in backends.items() if backend.is_quantised and not backend.is_recording)
        self._totals: dict[str, dict[str, _Totals]] = {label: defaultdict(_Totals) for label in labels}
        self._eager: LocalExecutor | None = None
        self._task = Task()
        self._simulated_samples = 32 if weight_bytes(model.module) <= SMALL else 2

    def _could_fail(self, label: str) -> bool:
        """A doubt about one question leaves this check meaningful, and one about the model does not."""
        doubt = self.findings.first(Doubt, label)
        closed = self.findings.first(Fault, label) or self.findings.first(Void, label)
        return not closed and (doubt is None or doubt.question is not None)

    def judge(self, case: Case) -> Iterator[Finding]:
        batch, self._task = case.in_full.batch, case.task
        outputs = {label: output.leaves for label, output in case.in_full.outputs.items()}
        if labels := [label for label in self._totals if label in outputs and self._could_fail(label)]:
            expected = self._float_outputs(batch, outputs)
            for label in labels:
                self._add(self._totals[label][case.stage], batch, expected, trees.align(outputs[label], expected))
        return iter(())

    def _float_outputs(self, batch: Batch, outputs: Mapping[str, trees.Leaves]) -> trees.Leaves:
        for label, leaves in outputs.items():
            if not self.backends[label].is_quantised and self.findings.is_open(label):
                return leaves
        eager = Backend("eager", Eager, {})
        self._eager = self._eager or LocalExecutor(eager, self._model, batch.call, holding=self._holding)
        return self._eager.observe(batch.call, batch.sizes).leaves

    def _add(self, totals: _Totals, batch: Batch, expected: trees.Leaves, got: trees.Leaves) -> None:
        shared = [path for path in expected if path in got]
        expected, got = ({path: side[path] for path in shared} for side in (expected, got))
        if not shared or not comparable(expected, got, self._task.any_shape):
            return
        errors = torch.zeros(batch.rows(expected), dtype=torch.float64)
        for path, old, new in self._signals(batch, expected, got):
            totals.following[path].add(old, new)
            if not (is_integer(old) or self._task.any_shape):
                squares = _squares(old, new)
                totals.squares[path] = squares.sum(1) + totals.squares.get(path, 0)
                errors += squares[0] if len(old) == len(errors) else squares[0].sum()
        if totals.first is None:
            totals.first = _rows(batch.call, torch.arange(len(errors)), self._simulated_samples)
        if float(errors.max()) > totals.worst[0]:
            ranked = errors.argsort(descending=True)
            totals.worst = float(errors.max()), _rows(batch.call, ranked, 4 * self._simulated_samples)

    def _signals(self, batch: Batch, *sides: trees.Leaves) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each output's path and its values on two sides, as (samples, ...). A stream's calls share their paths."""
        first, second = map(self._task.signals, sides)
        for path, old in first.items():
            if old.numel() and path in second and old.shape == second[path].shape:
                name, _, rest = path.partition(".")
                has_rows = old.shape[:1] == (batch.call.rows,)
                old, new = (values if has_rows else values[None] for values in (old, second[path]))
                yield rest if name in batch.parts else path, old, new

    def conclude(self) -> Iterator[Finding | str]:
        for label, stages in self._totals.items():
            if label not in self._opened and not self.findings.answer(label, "soundness"):
                is_model = self.backends[label].options.get("is_model")
                yield NotCheckable(label, "soundness", _NO_FLOAT_MODEL if is_model else _ONLY_GROSS)
            if self._could_fail(label):
                yield from self._verdict(label, stages)

    def _verdict(self, label: str, stages: dict[str, _Totals]) -> Iterator[Finding | str]:
        format, followed = str(self.backends[label].format), list[bool | None]()
        for stage, totals in stages.items():
            for path, following in totals.following.items():
                if isinstance(found := following.judge(_GAIN_ALLOWED[format]), str):
                    yield _fault(label, path, found, stage)
                    return
                followed += [] if stage else [found]
        try:
            for stage, totals in stages.items():
                if beyond := self._beyond_simulation(totals, format):
                    yield _fault(label, *beyond, stage)
                    return
        except Exception as error:
            reason = f"{format} could not be simulated on the model ({brief(error)}), so its error has no bound"
            yield f"For {label}, {reason}." if label in self._opened else Doubt(label, f"{reason}: name a float model.")
        if False in followed or True not in followed:
            yield Doubt(label, _TOO_FEW)

    def _beyond_simulation(self, totals: _Totals, format: str) -> tuple[str, str] | None:
        """The path of an output whose error the format does not explain, and a description of that."""
        errors = {path: _relative(squares) for path, squares in totals.squares.items() if squares.all()}
        explained = dict.fromkeys(errors, 0.0)
        for call in filter(None, (totals.first, totals.worst[1]) if errors else ()):
            with progress.task(f"Simulating {format}"):
                own, simulated = simulate(self._model.module, self._holding, call, format)
            parts = {path.partition(".")[0]: 0 for path in own} if call.whole else {}
            squares: dict[str, Tensor] = {}
            for path, old, new in self._signals(Batch(call, [], parts=parts), own, simulated):
                squares[path] = _squares(old, new).sum(1) + squares.get(path, 0)
            for path, sums in trees.align(squares, totals.following).items():
                explained[path] = max(explained.get(path, 0.0), _relative(sums), _FINEST)
            if all(error <= FACTOR * explained[path] for path, error in errors.items()):
                return None
        for path, error in errors.items():
            if error > FACTOR * explained[path] > 0:
                return path, (
                    f"is off by {error:.1%} of its size, where the coarsest honest use of {format} "
                    f"gives {explained[path]:.1%}"
                )
        return None


def _fault(label: str, path: str, wrong: str, stage: str) -> Fault:
    message = f"an output{f', {path},' * bool(path)} that {wrong}{f' (in {stage})' * bool(stage)}"
    return Fault(label, "values", message, None, path, question="soundness")


def _rows(call: Call, ranked: Tensor, count: int) -> Call:
    """A copy of the first few of these samples, or of the whole call if its outputs are not one for each."""
    return call.take(ranked[:count].tolist()) if len(ranked) == call.rows else call.copy()


def _squares(expected: Tensor, got: Tensor) -> Tensor:
    """The sums of squares of the error and of the expected values, as (2, samples)."""
    wide = torch.promote_types(floats.real(expected).dtype, torch.float32)
    old, new = (floats.real(values).to(wide).reshape(len(values), -1) for values in (expected, got))
    kept = counted(old, new)
    return torch.stack([part.where(kept, 0).norm(dim=1, dtype=torch.float64).square() for part in (new - old, old)])


def _relative(squares: Tensor) -> float:
    return math.sqrt(squares[0] / squares[1]) if squares[1] else 0.0
