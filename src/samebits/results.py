"""What all results share: their JSON form, and rates with confidence intervals."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

SCHEMA_VERSION = 1


def clopper_pearson(count: float, total: int) -> tuple[float, float]:
    from scipy.special import betaincinv

    low = float(betaincinv(count, total - count + 1, 0.025)) if count else 0.0
    high = float(betaincinv(count + 1, total - count, 0.975)) if count < total else 1.0
    return low, high


@dataclass(frozen=True)
class Rate:
    """`count` of `total`, with the exact (Clopper-Pearson) 95% interval of the share."""

    count: int
    total: int
    low: float
    high: float

    @classmethod
    def of(cls, count: int, total: int) -> "Rate":
        return cls(count, total, *clopper_pearson(count, total))

    @property
    def share(self) -> float:
        return self.count / self.total if self.total else 0.0

    def __str__(self) -> str:
        return f"{self.count:,} of {self.total:,} ({self.share:.1%}; 95% interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True)
class Measure:
    """A figure that a task's users know, over all the samples so far."""

    name: str
    kind: Literal["share", "mean", "largest", "smallest"]
    value: float
    total: int = 1
    """How many things a share or a mean is taken over."""

    @classmethod
    def share(cls, name: str, count: int, total: int) -> "Measure":
        return cls(name, "share", count / total if total else 0.0, total)

    def merged(self, other: "Measure") -> "Measure":
        total = self.total + other.total
        if self.kind in ("largest", "smallest"):
            value = (max if self.kind == "largest" else min)(self.value, other.value)
        else:
            value = (self.value * self.total + other.value * other.total) / max(1, total)
        return dataclasses.replace(self, value=value, total=total)

    def __str__(self) -> str:
        if self.kind == "share":
            return f"{self.value:.2%} ({round(self.value * self.total):,} of {self.total:,})"
        words = {"mean": "mean", "largest": "at most", "smallest": "at least"}
        return f"{words[self.kind]} {self.value:.{2 if self.value < 0.5 else 4}g}"


def plain(value: Any) -> Any:
    """Strict JSON values. NaN and the infinities become strings. Fields marked `json=False` are left out."""
    if dataclasses.is_dataclass(value):
        fields = (field for field in dataclasses.fields(value) if field.metadata.get("json", True))
        return {field.name: plain(getattr(value, field.name)) for field in fields}
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, Tensor):
        return value.tolist()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def document(kind: str, **content: Any) -> dict[str, Any]:
    """The top level of a JSON report, which always has the same few keys."""
    head = {"schema": SCHEMA_VERSION, "kind": kind, "verdict": None, "flips": [], "chimeras": [], "module": None}
    return {**head, "causes": [], **plain(content)}
