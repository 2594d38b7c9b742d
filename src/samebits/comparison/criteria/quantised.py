"""Rounding does not bound a quantised backend's error, so nothing clears it."""

from collections.abc import Iterator

from samebits.comparison.criteria.criterion import Criterion
from samebits.comparison.findings import Doubt, Finding

_UNJUDGED = (
    "it runs in int8, where samebits cannot tell a quantiser's honest cost from a mistake. Its shapes, NaNs and "
    "answers were compared: judge the changed answers and the accuracy yourself."
)


class QuantisedCriterion(Criterion):
    def conclude(self) -> Iterator[Finding | str]:
        return (Doubt(label, _UNJUDGED) for label, backend in self.backends.items() if backend.is_quantised)
