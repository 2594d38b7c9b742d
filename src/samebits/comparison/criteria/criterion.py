"""The base class of criteria: outputs in, findings out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from samebits.backends.backend import Backend
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.findings import Finding, Findings
from samebits.tasks.driving import Batch, ToAnswer
from samebits.tasks.task import Task


@dataclass(frozen=True)
class Case:
    """What the backends gave for one batch. Each mapping is by label, and has those that still run."""

    batch: Batch
    seen: Mapping[str, Seen]
    again: Mapping[str, Seen]
    """Second runs that gave other bits."""
    overwritten: Mapping[str, tuple[str, ...]]
    gaps: Mapping[tuple[str, str], Tensor]
    """How far apart a pair is on each sample, or on the whole call if the outputs have no sample axis."""
    notable: Tensor
    """The samples with a changed answer, a NaN or an infinity, where backends may be wrong together."""
    task: Task
    in_full: ToAnswer
    """As the backends gave it. A language model's `batch` and `seen` have only some of the vocabulary."""
    stage: str = ""


class Criterion:
    """One standard by which backends are judged. It reads what has been found so far, and changes none of it."""

    def __init__(self, backends: Mapping[str, Backend], findings: Findings) -> None:
        self.backends, self.findings = backends, findings

    def judge(self, case: Case) -> Iterator[Finding]:
        return iter(())

    def conclude(self) -> Iterator[Finding | str]:
        """After the last batch: what only the whole run shows, and notes for the result."""
        return iter(())
