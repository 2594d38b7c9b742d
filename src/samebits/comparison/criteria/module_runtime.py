"""Does each layer of a quantised module compute what its weights say?"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from samebits import ambient, floats, trees
from samebits.backends.backend import Backend
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Answered, Finding, Findings, NotCheckable
from samebits.comparison.results import Fault
from samebits.errors import SamebitsError, printable
from samebits.execution.local import LocalExecutor
from samebits.models.model import Model
from samebits.quantisation.layers import QuantisedLayer
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.module_layers import deviation
from samebits.quantisation.module_model import QuantisedModule

_CALLS = 2
"""Of each layer. In decoding, these are the prompt and the first step, which may take other kernels."""


class ModuleRuntimeCriterion(Criterion):
    """Runs the first batch again, with each quantised layer's input and output watched."""

    def __init__(
        self, backends: Mapping[str, Backend], findings: Findings, model: Model, opened: Mapping[str, QuantisedModel]
    ) -> None:
        super().__init__(backends, findings)
        self._model = model
        self._waiting = {label: module for label, module in opened.items() if isinstance(module, QuantisedModule)}

    def judge(self, case: Case) -> Iterator[Finding]:
        for label in [label for label in self._waiting if label in case.seen]:
            try:
                yield self._check(label, self._waiting.pop(label), case)
            except SamebitsError as reason:
                yield NotCheckable(label, "runtime", f"Its layers cannot be watched: {str(reason).rstrip('.')}.")

    def _check(self, label: str, quantised: QuantisedModule, case: Case) -> Finding:
        calls, wrong = Counter[str](), dict[str, tuple[float, float]]()

        def watch(layer: QuantisedLayer, part: nn.Module, args: Any, output: Any) -> None:
            source = quantised.sources.get(layer.name)
            if source is not None and args and isinstance(output, Tensor) and calls[layer.name] < _CALLS:
                calls[layer.name] += 1
                off, allowed = deviation(layer, source, args[0], output)
                if not off <= allowed:
                    wrong.setdefault(layer.name, (off, allowed))

        batch, seen = case.batch, case.seen[label].outputs
        executor = LocalExecutor(self.backends[label], self._model, batch.call, holding="shared")
        root = executor.runner.module.get_submodule(quantised.root)
        for layer in quantised.layers:
            root.get_submodule(layer.name).register_forward_hook(partial(watch, layer))
        with ambient.uncompiled():
            outputs = trees.align(executor.observe(batch.call, batch.sizes).leaves, seen)
        for name, (off, allowed) in wrong.items():
            message = (
                f"a layer, {printable(name)}, that does not compute what its quantised weights say: its output is off "
                f"by {off:.1%} of its size, where rounding explains {allowed:.1%}"
            )
            return Fault(label, "values", message, question="runtime")
        if not calls:
            return NotCheckable(label, "runtime", "None of its quantised layers was called as a module.")
        if not all(path in outputs and floats.same_bits(outputs[path], seen[path]) for path in seen):
            return NotCheckable(label, "runtime", "It gives other bits while its layers are watched, as if compiled.")
        detail = (
            f"{len(calls):,} of its {len(quantised.layers):,} quantised layers ran, and gave what their weights say."
        )
        return Answered(label, "runtime", detail)
