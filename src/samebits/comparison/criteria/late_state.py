"""State that only a later call sets is not carried, so the calls after it were not checked as they are served."""

from collections.abc import Iterator, Mapping

from samebits.backends.backend import Backend
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Finding, Findings, Void


class LateStateCriterion(Criterion):
    def __init__(self, backends: Mapping[str, Backend], findings: Findings) -> None:
        super().__init__(backends, findings)
        self._written_at_first: set[str] | None = None

    def judge(self, case: Case) -> Iterator[Finding]:
        written = {path for seen in case.seen.values() for path in seen.effects if path.startswith("buffer")}
        if self._written_at_first is None:
            self._written_at_first = written
        elif (late := written - self._written_at_first) and not case.batch.prompts:
            reason = (
                f"the {min(late)} first changes at sample {case.batch.samples[0]}, so the model keeps state: "
                "set answer (--answer) to stream."
            )
            yield from (Void(label, reason) for label in self.backends)
