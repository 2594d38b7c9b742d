"""An output belongs to the caller, so the next call may not write to it."""

from collections.abc import Iterator, Mapping

from samebits import trees
from samebits.backends.backend import Backend
from samebits.backends.eager import Eager
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Finding, Findings
from samebits.comparison.results import Fault


class OverwritingCriterion(Criterion):
    def __init__(self, backends: Mapping[str, Backend], findings: Findings) -> None:
        super().__init__(backends, findings)
        self._paths: dict[str, set[str]] = {label: set() for label in backends}

    def judge(self, case: Case) -> Iterator[Finding]:
        for label, paths in case.overwritten.items():
            self._paths[label] |= set(paths)
        return iter(())

    def conclude(self) -> Iterator[Finding | str]:
        runners = {label: backend.runner for label, backend in self.backends.items()}
        eager = [
            self._paths[label] for label, runner in runners.items() if issubclass(runner, Eager) and runner.is_eager
        ]
        # What eager PyTorch does is the model's own doing. Without it, so is what every backend does.
        own = set().union(*eager) if eager else set.intersection(*self._paths.values())
        for label, paths in self._paths.items():
            if path_list := sorted(paths - own):
                name = trees.output_name(path_list[0])
                message = f"a side effect: the next call overwrites its {name}, which the caller still holds"
                yield Fault(label, "side effect", message, None, path_list[0])
        if own:
            yield f"The model's next call overwrites its {trees.output_name(min(own))}: copy it if you keep it."
