"""What `scan` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.results import document, plain

IN_FLOAT32 = "add dtype=f32 to both backends."
_CHANGES_SHOWN = 8


@dataclass(frozen=True)
class Signal:
    name: str
    suspicious: bool | None
    """None if the check did not run, or could not have found anything."""
    evidence: str
    samples: list[int] = field(default_factory=list)

    @property
    def finding(self) -> str:
        return {True: "suspicious", False: "nothing", None: "not checked"}[self.suspicious]


@dataclass(frozen=True)
class Scan:
    model: str
    backends: list[str]
    signals: list[Signal]
    limits: list[str]
    """What it cannot rule out."""
    changes: list[str] | None = None
    """With a base model: the parameters that were added, changed or removed."""

    @property
    def suspicious(self) -> bool:
        return any(each.suspicious for each in self.signals)

    @property
    def verdict(self) -> Literal["inconclusive"] | None:
        return "inconclusive" if not self.suspicious and any(each.suspicious is None for each in self.signals) else None

    @property
    def findings(self) -> set[str]:
        return {"suspicious"} if self.suspicious else set()

    @property
    def summary(self) -> str:
        if self.suspicious:
            return "Suspicious: " + " ".join(each.evidence for each in self.signals if each.suspicious)
        if self.verdict:
            reasons = dict.fromkeys(each.evidence for each in self.signals if each.suspicious is None)
            return "Inconclusive scan: " + " ".join(reasons)
        return "The scan found no sign that the weights were shaped to exploit the backends' difference."

    @property
    def next_step(self) -> str:
        if self.suspicious:
            return (
                "Unless these inputs were crafted, do not serve the weights as they are: "
                "get them from a source you trust, or validate and serve sb.exact(model)."
            )
        return (
            "Remove the cause above and scan again."
            if self.verdict
            else "Only sb.exact or sb.supervisor rules such a backdoor out."
        )

    @property
    def remarks(self) -> list[str]:
        limits = [f"It cannot rule out {each}" for each in self.limits]
        if self.changes is None:
            return limits
        shown, hidden = ", ".join(self.changes[:_CHANGES_SHOWN]) or "none", len(self.changes) - _CHANGES_SHOWN
        more = f", and {hidden} more that --json lists" if hidden > 0 else ""
        return [f"Differences from the base model: {shown}{more}.", *limits]

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.remarks, f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        return document(
            "scan", **plain(self), verdict=self.verdict, suspicious=self.suspicious, next_step=self.next_step
        )
