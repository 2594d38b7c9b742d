"""The opened backends of a search."""

from typing import Any

from torch import Tensor

from samebits.errors import CannotRun
from samebits.execution.executor import Executor
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call


class Spent(Exception):
    """This sample's passes, or the whole search's time, ran out."""


class OpenBackends:
    def __init__(self, testbed: Testbed, example: Call) -> None:
        self.model, self._example = testbed.model, example
        self.labels = [backend.label for backend in testbed.backends]
        self.sides: list[Executor] = [testbed.open(backend, example) for backend in testbed.backends]
        self.current = 0
        """The backend that was asked last, and so the one to blame for an error."""
        self.differed = False

    def warm_up(self) -> list[Any]:
        """Make every backend compile or export now. Returns their outputs for the example."""
        return [self.output(index, self._example) for index in range(len(self.sides))]

    def output(self, index: int, call: Call) -> Any:
        """One backend's output for a call of one sample. With `batch=N`, the sample is its own neighbours."""
        side, self.current = self.sides[index], index
        copies = side.backend.options.get("batch")
        return side.run(call.take([0] * copies) if copies else call)

    def require_numbers(self, scores: Tensor, sample: str) -> None:
        """`scores` is (backends, classes). A search that starts from NaN finds nothing, whatever the backends do."""
        if labels := [label for label, row in zip(self.labels, scores, strict=True) if row.isnan().any()]:
            raise CannotRun(f"{labels[0]} gives NaN on {sample}, so it has no answer to split: run samebits compare.")

    def fallback(self) -> str | None:
        for label, side in zip(self.labels, self.sides, strict=True):
            if (evidence := side.evidence()) and evidence.fallback:
                return f"{label}: {evidence.fallback}"
        return None
