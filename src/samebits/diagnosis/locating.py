"""`locate`."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from samebits import defaults, progress
from samebits.backends.backend import Backend, BackendLike
from samebits.backends.eager import Eager
from samebits.backends.exported import Exported
from samebits.backends.options import FOR_PROMPTS
from samebits.comparison.comparing import DEFAULT_BACKENDS, compare_inputs
from samebits.comparison.gates import Limits
from samebits.comparison.results import WORST_FIRST, Comparison, SideResult
from samebits.diagnosis.choosing import Inputs, telling_sample
from samebits.diagnosis.fixes import find_fix
from samebits.diagnosis.inquiry import Lead, leads
from samebits.diagnosis.keeping import Goal, QuantisedSide
from samebits.diagnosis.overflow import keep_in_float32
from samebits.diagnosis.patching import patch
from samebits.diagnosis.profiling import measure
from samebits.diagnosis.results import Location, listed
from samebits.diagnosis.scripts import write_script
from samebits.diagnosis.shrinking import shrunk
from samebits.diagnosis.stages import Remedy, find_stage, lowered_precision
from samebits.diagnosis.trials import BackendUnderTest, Lab, Outcome, OutOfTime
from samebits.diagnosis.visits import Visit
from samebits.errors import CannotRun, SamebitsError, brief
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.models.loading import ModelLike
from samebits.models.onnx_graph.module import OnnxModule
from samebits.tasks.driving import Decoding
from samebits.tasks.table import AnswerLike, parse_task

_UNFUSED = "eager:fastpath=off"
_BATCHING = ("batch", *FOR_PROMPTS)
_RECORDED = "a recording cannot be run in parts: run samebits locate on the machine that made it."


def locate(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    new_tokens: int = defaults.NEW_TOKENS,
    decode: int | str = defaults.DECODE,
    max_flip_rate: float | None = None,
    max_kl: float | None = None,
    max_accuracy_drop: float | None = None,
    keep: int | None = None,
    budget: float | None = None,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
    on_verdict: Callable[[Comparison], object] | None = None,
) -> Location:
    """Compare, then find the layer, the operator and the stage at which the worst pair of backends parts.

    For a quantised backend, find the fewest layers to keep in float that meet the `max_` limits, or with none that
    remove half the damage. With `keep`, that many layers are kept.

    After `budget` seconds past the comparison, no further compilation starts, and the result lists what is missing.
    """
    task, decoding = parse_task(answer), Decoding(new_tokens, decode)
    goal = Goal(Limits(max_flip_rate, max_kl, max_accuracy_drop), keep)
    with open_testbed(model, on, seed=seed, isolate=isolate, timeout=timeout) as testbed:
        source = Inputs(testbed, inputs, limit, task, decoding)
        comparison = compare_inputs(testbed, source.given, limit, task, decoding).allowing(goal.limits)
        if on_verdict is not None:
            on_verdict(comparison)
        seconds = math.inf if budget is None else budget
        return locate_compared(testbed, comparison, source, seed, seconds, isolate, keep)


def locate_compared(
    testbed: Testbed,
    comparison: Comparison,
    source: Inputs,
    seed: int,
    budget: float,
    isolate: bool,
    keep: int | None = None,
) -> Location:
    crashed = any(fault.kind == "crash" for fault in comparison.faults)
    with closing(Lab(seed, time.monotonic() + budget, testbed.timeout, isolate and crashed)) as lab:
        search = _Search(testbed, comparison, lab)
        search.run(source, Goal(comparison.pairs[0].limits, keep))
        return replace(search.found, builds=lab.builds)


class _Search:
    """Each step adds to `found`. One that cannot be made is listed as skipped, and those that can still are."""

    def __init__(self, testbed: Testbed, comparison: Comparison, lab: Lab) -> None:
        self._model, self._lab = testbed.model, lab
        # A limit that the samples cannot decide is no reason to stop.
        pairs = zip(comparison.allowing(Limits()).pairs, testbed.backends[1:], strict=True)
        self._pair, second = min(pairs, key=lambda each: (WORST_FIRST.index(each[0].verdict), not each[0].flips))
        self._backends = testbed.backends[0], second
        only_first_quantised = self._pair.first.format and not (self._pair.second.format or self._pair.second.fault)
        self._place = 0 if self._pair.first.fault or only_first_quantised else 1
        self._side: SideResult = (self._pair.first, self._pair.second)[self._place]
        self._both_faulty = bool(self._pair.first.fault and self._pair.second.fault)
        trusted = _UNFUSED if self._both_faulty else self._backends[1 - self._place].label
        self.found = Location(comparison, (trusted, self._side.label), telling_sample(self._pair))

    def _add(self, **fields: Any) -> None:
        self.found = replace(self.found, **fields)

    @contextmanager
    def _step(self, what: str) -> Iterator[None]:
        try:
            with progress.task(f"Finding {what}"):
                yield
        except OutOfTime:
            self.found.skipped.append(f"{what}, as the time budget ran out.")
        except Exception as error:
            # Taking a model apart runs its code in ways that its author never meant, so anything can be raised.
            reason = str(error) if isinstance(error, SamebitsError) else f"{brief(error)}."
            self.found.skipped.append(f"{what}: {reason}")

    def run(self, source: Inputs, goal: Goal) -> None:
        if goal.count and not self._side.format:
            self.found.notes.append(f"keep (--keep) had no effect, as {self._side.label} is not quantised.")
        if self._pair.verdict == "inconclusive":
            self.found.skipped.append("everything, as the comparison is inconclusive.")
        if self._pair.verdict in ("identical", "inconclusive"):
            return
        if self._both_faulty:
            self.found.notes.append(f"Both backends are at fault. This is about {self._side.label}.")
        if self._side.format:
            with self._step("the faulty layer" if self._side.fault else "the layers to keep in float"):
                self._take_quantised_apart(source, goal)
            return
        with self._step("the cause"):
            self._note_batching()
            self._open(source)
            self._keep_in_float32(source)
            self._explain()

    def _take_quantised_apart(self, source: Inputs, goal: Goal) -> None:
        """Every quantised layer is further from its float one than rounding explains, so none is run alone."""
        backend, fault = self._backends[self._place], self._side.fault
        if backend.is_recording:
            raise CannotRun(_RECORDED)
        if fault and not fault.causes:
            raise CannotRun("no check traced this fault to a layer.")
        if not fault and (self._place == 0 or self._pair.first.format):
            raise CannotRun("the loss is measured against the first backend: name a float one first.")
        is_sound = not (self._both_faulty or (self._pair.first.format and self._pair.second.format))
        trusted = self._backends[1 - self._place] if is_sound else Backend.parse("eager")
        side = QuantisedSide(backend, trusted, self._model, source, self._lab.check_time)
        if fault:
            self._add(culprit=(culprit := side.culprit(fault)))
            self._add(culprit=side.confirmed(culprit))
            return
        self._add(damage=side.damage())
        if side.unranked:
            self.found.notes.append(f"Not ranked, as the model has no layer for them: {listed(side.unranked)}.")
        self._add(
            kept=side.keep(
                self.found.damage, goal, replace(self._pair, limits=goal.limits), self.found.comparison.samples
            )
        )

    def _note_batching(self) -> None:
        """Both backends get the same call, so what batching does to the outputs cannot show in any layer."""
        first, second = self._backends
        differing = {key for key in first.options | second.options if first.options.get(key) != second.options.get(key)}
        batching = " and ".join(f"{key}=" for key in _BATCHING if key in differing)
        if not batching or self._side.fault:
            return
        advice = "samebits compare --sweep measures each serving condition."
        if first.runner is second.runner and differing.issubset(_BATCHING):
            raise CannotRun(f"the backends differ only in {batching}, which is not traced to layers: {advice}")
        self.found.notes.append(f"The effect of {batching} is not traced to layers: {advice}")

    def _subject(self, backend: Backend, call: Call) -> BackendUnderTest:
        return BackendUnderTest(backend, self._model, call, self._lab)

    def _open(self, source: Inputs) -> None:
        """Find a call on which the fault shows by itself."""
        self._lab.check_time()
        backend = self._backends[self._place]
        if isinstance(self._model.module, OnnxModule):
            raise CannotRun("an ONNX file cannot be run in parts: name the PyTorch model that it came from.")
        if backend.is_recording:
            raise CannotRun(_RECORDED)
        self._lowered = self._side.evidence.lowered if self._side.evidence and "file" not in backend.options else None
        for each in self._backends:
            if issubclass(each.runner, Exported) and "file" in each.options:
                self.found.notes.append(f"A file cannot be run in parts, so a fresh export stands for {each.label}.")
        calls, outcome = source.calls_with(self.found.sample, backend.options), Outcome()
        attempts = [(call, backend) for call in calls]
        if "dynamic" in backend.runner.accepts and "dynamic" not in backend.options:
            # A compiler makes shapes dynamic once they vary, and the fault may need that.
            attempts.append((calls[-1], replace(backend, options=backend.options | {"dynamic": True})))
        for call, attempt in attempts:
            self._call, self._suspect = call, self._subject(attempt, call)
            known = source.is_only(call) and "file" not in backend.options
            if known or self._lowered or not self._side.fault:
                return
            if (outcome := self._suspect.trial(self._suspect.whole)).fault:
                return
        if "file" in backend.options and not outcome.doubt:
            raise CannotRun(
                "a fresh export is sound on that call, so the fault is in your file: "
                "export it again, from these weights and in eval mode."
            )
        if issubclass(backend.runner, Exported) and not outcome.doubt:
            raise CannotRun(
                "a conversion made from that call is sound, so the fault depends on the input that the model was "
                "converted from: look for a size, a branch or a state that becomes a constant."
            )
        reason = outcome.doubt or "it needs earlier calls or a KV cache."
        raise CannotRun(f"the fault does not show in one plain call of the model: {reason}")

    def _keep_in_float32(self, source: Inputs) -> None:
        if self._side.fault and self._side.fault.kind == "nonfinite" and self._suspect.working == torch.float16:
            with self._step("the layers to keep in float32"):
                self._add(kept=keep_in_float32(self._model, self._suspect, self._call, source))

    def _explain(self) -> None:
        suspect, hints, measurement = self._suspect, list[Visit](), None
        other = self._backends[1 - self._place]
        with self._step("the profile"):
            if other.is_recording:
                raise CannotRun(_RECORDED)
            opposite = self._subject(other, self._call)
            measurement = measure(opposite, suspect) if self._place else measure(suspect, opposite)
            self._add(profile=measurement.profile())
            hints = [] if self._lowered else measurement.suspicious(suspect)
        lead = None
        if self._lowered:
            stage, remedies = lowered_precision(suspect, self._lowered)
            self._add(stage=stage)
            self._fix(remedies, None)
        else:
            with self._step("the module"):
                lead = self._find_module(hints)
        if self.found.kept and self.found.kept.met:
            # An overflow is no bug in a backend, so there is no stage to blame and nothing to report.
            with self._step("a fix"):
                self._add(fix=lead and find_fix(suspect, [], lead.names, lead.module))
        elif lead is not None:
            self._follow(lead)
        elif measurement is not None:
            with self._step("the layers' shares"):
                self._add(patching=patch(measurement))

    def _trusted(self) -> BackendUnderTest:
        backend = self._backends[1 - self._place]
        if self._both_faulty or backend.options.keys() & {"call", "file"}:
            backend = Backend(_UNFUSED, Eager, {"fastpath": False})
            self._add(backends=(backend.label, self._side.label))
        return self._subject(backend, self._call)

    def _find_module(self, hints: list[Visit]) -> Lead | None:
        best, faulty = None, bool(self._side.fault)
        for lead in leads(self._suspect, hints, faulty):
            best = best or lead
            try:
                with self._step("the operator"):
                    lead.find_operators()
                if not faulty:
                    lead.culprit = replace(lead.culprit, doubt="on these inputs, the outputs stay within rounding.")
                if not faulty or lead.confirm(self._trusted()):
                    best = lead
                    break
            finally:
                self._add(culprit=best.culprit, operators=best.operators)
        if faulty and best is None:
            raise CannotRun("no part showed the fault again, not even the whole model.")
        return best

    def _follow(self, lead: Lead) -> None:
        suspect, part, remedies = self._suspect, lead.smallest, list[Remedy]()
        if lead.no_operator:
            self.found.skipped.append(f"the operator: {lead.no_operator}")
        with self._step("smaller tensors"):
            part = shrunk(suspect, part) if lead.taped else part
        with self._step("the stage"):
            stage, found = find_stage(suspect, part)
            remedies += found
            self._add(stage=stage)
        if self._side.fault:
            self._fix(remedies, lead)
        with self._step("the script"):
            self._add(script=write_script(suspect, part, lead.culprit.fault.kind == "crash"))

    def _fix(self, remedies: Sequence[Remedy], lead: Lead | None) -> None:
        with self._step("a fix"):
            names, part = (lead.names, lead.module) if lead else ([], None)
            self._add(fix=find_fix(self._suspect, remedies, names, part))
            if self.found.fix is None:
                self.found.notes.append("No setting that was tried removes the fault from the whole model.")
