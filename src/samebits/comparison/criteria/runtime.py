"""Does the runtime compute what the quantised graph says?

One value that rounds the other way moves many in the next layer, and soon every rounding differs, so the bits cannot be
compared. The graph is run as written, and then with an honest runtime's leeway, which measures how far that may lead.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import floats, progress, trees
from samebits.backends.as_written import IrAsWritten, OnnxAsWritten
from samebits.backends.backend import Backend
from samebits.backends.exported import Exported
from samebits.backends.onnxruntime import OnnxRuntime
from samebits.backends.runner import Evidence
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Answered, Doubt, Finding, Findings, NotCheckable
from samebits.comparison.results import Fault
from samebits.errors import CannotRun, SamebitsError
from samebits.execution.local import LocalExecutor
from samebits.models.model import Model
from samebits.models.onnx_graph.leeway import Leeway, granted
from samebits.models.weights import Holding
from samebits.quantisation.onnx_biases import with_other_bias_scale
from samebits.tasks.driving import Batch

FACTORS = torch.tensor([2.0, 3.0])
"""How many times the leeway's largest effect an output may be off: in root mean square, and in its worst element."""
MOST_RUNS = 12
Run = Callable[[Leeway | None], trees.Leaves]


@dataclass(frozen=True)
class _Suspect:
    """The batch that has the sample on which a backend differed most from another."""

    gap: float
    batch: Batch
    outputs: trees.Leaves
    rows: list[int] | None
    """That sample and one more, or None for the whole call."""


class _Allowance:
    """How far each output may be from the graph's. It grows with each run, and runs are made only while needed."""

    def __init__(self, run: Run, leeway: Leeway) -> None:
        self._run, self._leeway, self._runs = run, leeway, 0
        self.expected = {path: values for path, values in run(None).items() if _is_quantity(values)}
        self.limits = {path: torch.zeros(2) for path in self.expected}

    def excess(self, one: trees.Leaves, other: trees.Leaves) -> tuple[float, str]:
        """The largest ratio of a distance between two results to its limit, and that output's path."""
        while True:
            ratios = {path: _distance(one[path], other[path]) / limit for path, limit in self.limits.items()}
            worst = max((float(ratio.nan_to_num(0, math.inf).max()), path) for path, ratio in ratios.items())
            if worst[0] <= 1 or self._runs == MOST_RUNS:
                return worst
            self._runs += 1
            moved = self._run(self._leeway)
            if not _fit(moved, self.expected):
                raise CannotRun("the shapes of its outputs depend on how values are rounded")
            for path, values in self.expected.items():
                self.limits[path] = self.limits[path].maximum(FACTORS * _distance(moved[path], values))
                if not self.limits[path].isfinite().all():
                    raise CannotRun("other rounding alone makes its outputs NaN or infinite")


class RuntimeCriterion(Criterion):
    def __init__(
        self,
        backends: Mapping[str, Backend],
        findings: Findings,
        model: Model,
        holding: Holding,
        seed: int,
        evidence: Callable[[str], Evidence | None],
    ) -> None:
        super().__init__(backends, findings)
        self._model, self._holding, self._seed, self._evidence = model, holding, seed, evidence
        self._suspects: dict[str, _Suspect] = {}

    def judge(self, case: Case) -> Iterator[Finding]:
        for label, seen in case.seen.items():
            if not _runs_a_quantised_file(self.backends[label]) or (case.stage and label in self._suspects):
                continue
            count = case.batch.rows(seen.outputs)
            gaps = [gap.nan_to_num(math.inf) for pair, gap in case.gaps.items() if label in pair and len(gap) == count]
            gap, row = torch.stack(gaps or [torch.zeros(count)]).amax(0).max(0)
            if label not in self._suspects or gap > self._suspects[label].gap:
                rows = [int(row), count - 1 if row < count - 1 else 0] if count > 2 else None
                self._suspects[label] = _Suspect(float(gap), case.batch, seen.outputs, rows)
        return iter(())

    def conclude(self) -> Iterator[Finding | str]:
        for label, backend in self.backends.items():
            if label in self._suspects:
                try:
                    with progress.task("Running the quantised graph as written"):
                        found = self._check(label, self._suspects[label])
                except SamebitsError as reason:
                    found = _unchecked(backend, str(reason).rstrip("."))
                yield found
            elif _runs_a_quantised_file(backend):
                yield NotCheckable(label, "runtime", "It gave no outputs.")
            elif backend.is_quantised and not self.findings.answer(label, "runtime"):
                yield NotCheckable(label, "runtime", "It ran no ONNX or OpenVINO file that says what to compute.")

    def _check(self, label: str, suspect: _Suspect) -> Finding:
        backend, batch, rows = self.backends[label], suspect.batch, suspect.rows
        leeway = Leeway(
            torch.Generator().manual_seed(self._seed),
            _epsilon(self._evidence(label)),
            int8_activations=not issubclass(backend.runner, OnnxRuntime),
        )
        runner = IrAsWritten if backend.options["file"].suffix.lower() == ".xml" else OnnxAsWritten
        options = {key: value for key, value in backend.options.items() if key in ("file", "dtype", "batch")}
        twin = Backend(label, runner, options | {"epsilon": leeway.epsilon})
        graph = LocalExecutor(twin, self._model, batch.call, holding=self._holding)

        def chosen(outputs: trees.Leaves) -> trees.Leaves:
            return {path: values[rows] if rows else values for path, values in outputs.items()}

        def run(whole: bool, leeway: Leeway | None) -> trees.Leaves:
            call, sizes = (batch.call, batch.sizes) if whole or not rows else (batch.call.take(rows), None)
            with granted(leeway):
                outputs = trees.align(graph.observe(call, sizes).leaves, suspect.outputs)
            return chosen(outputs) if whole else outputs

        found = chosen(suspect.outputs)
        allowance = _Allowance(lambda leeway: run(False, leeway), leeway)
        if rows and not _fit(found, allowance.expected):
            allowance, rows_alone = _Allowance(lambda leeway: run(True, leeway), leeway), False
        else:
            rows_alone = bool(rows)
        if not (expected := allowance.expected) or not _fit(found, expected):
            raise CannotRun("it has no output of real numbers in the shape that the runtime gave")
        excess, path = allowance.excess(found, expected)
        if excess > 1 and rows_alone:
            # The samples may depend on their batch, as they do through a dynamic range.
            whole = _Allowance(lambda leeway: run(True, leeway), leeway)
            allowance = whole if allowance.excess(whole.expected, expected)[0] > 1 else allowance
            excess, path = allowance.excess(found, expected := whole.expected)

        size = float(_distance(expected[path].nan_to_num(0, 0, 0), torch.zeros(()))[0]) or 1.0
        off, limit = _distance(found[path], expected[path]) / size, allowance.limits[path] / size
        samples = [batch.samples[row] for row in rows] if rows else batch.samples
        if excess > 1:
            self._require_one_meaning(backend)
            worst = int(off[0] <= limit[0])
            message = (
                f"outputs that are not what its quantised graph computes: {('they are', 'one value is')[worst]} off by "
                f"{_percent(off[worst])} of their size, where other rounding explains {_percent(limit[worst])}"
            )
            return Fault(label, "values", message, samples[0], path, question="runtime")
        if off[0] > 0.5:
            raise CannotRun("other rounding alone moves its outputs by as much as half their size")
        where = f"On {len(samples)} sample{'s' * (len(samples) > 1)}, with the one that differed most,"
        if not off[0]:
            return Answered(label, "runtime", f"{where} it gave the graph's own values.")
        detail = f"{where} it is {_percent(off[0])} from the graph, and other rounding explains {_percent(limit[0])}."
        return Answered(label, "runtime", detail)

    def _require_one_meaning(self, backend: Backend) -> None:
        """A wrong scale, which is already a fault of the file, can also break what the runtime's kernels assume."""
        soundness, file = self.findings.answer(backend.label, "soundness"), backend.options["file"]
        is_unsound = soundness and soundness.status == "failed" and file.suffix.lower() != ".xml"
        if is_unsound and (node := with_other_bias_scale(file)):
            raise CannotRun(f"the scale of {node}'s bias is not the product of its input's and its weight's")


def _unchecked(backend: Backend, reason: str) -> Finding:
    if backend.options.get("is_model"):
        # There is no float model, so no other check could clear it.
        return Doubt(
            backend.label, f"its graph cannot be checked ({reason}): give the float model as MODEL.", "runtime"
        )
    return NotCheckable(backend.label, "runtime", f"Its graph cannot be checked: {reason}.")


def _runs_a_quantised_file(backend: Backend) -> bool:
    return backend.is_quantised and issubclass(backend.runner, Exported) and "file" in backend.options


def _epsilon(evidence: Evidence | None) -> float:
    """Of the floats that the runtime used between its quantised layers."""
    half = {floats.dtype_name(dtype): floats.epsilon(dtype) for dtype in (torch.bfloat16, torch.float16)}
    return half.get(evidence.precision, 0.0) if evidence else 0.0


def _is_quantity(values: Tensor) -> bool:
    """Wider integers are classes or indices, between which a distance means nothing."""
    return values.numel() > 0 and (values.is_floating_point() or values.dtype in (torch.int8, torch.uint8))


def _fit(outputs: trees.Leaves, expected: trees.Leaves) -> bool:
    return all(path in outputs and outputs[path].shape == values.shape for path, values in expected.items())


def _distance(one: Tensor, other: Tensor) -> Tensor:
    """Its root mean square and its largest element."""
    apart = floats.distance(one, other.expand_as(one))
    return torch.stack([apart.square().mean().sqrt(), apart.max()]).float()


def _percent(share: Tensor) -> str:
    return f"{float(f'{100 * float(share):.2g}'):g}%"
