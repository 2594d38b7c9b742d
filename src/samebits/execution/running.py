"""`run`: a model's outputs on one backend."""

from typing import Any

from samebits.backends.backend import BackendLike
from samebits.errors import CannotRun, Crashed, UsageError
from samebits.execution.starting import open_testbed
from samebits.inputs.prompts import are_prompts
from samebits.inputs.python import is_one_call
from samebits.models.loading import ModelLike


def run(model: ModelLike, inputs: object, on: BackendLike = "eager", *, seed: int = 0) -> Any:
    """The outputs, on the CPU, in the structure that the model returns; a list of them for several calls.

    Raises `CannotRun` if the backend fell back, since the outputs would not be that backend's.
    """
    with open_testbed(model, [on], at_least=1, seed=seed) as testbed:
        if are_prompts(inputs, testbed.model.text):
            raise UsageError("run takes tensors: tokenise the prompts first, or give them to compare.")
        (backend,), side, outputs = testbed.backends, None, []
        for call in testbed.calls(inputs, None)[0]:
            try:
                side = side or testbed.open(backend, call)
                outputs.append(side.run(call))
            except (CannotRun, Crashed):
                testbed.check_input(call)
                raise
        evidence = side.evidence() if side else None
        if evidence and evidence.fallback:
            raise CannotRun(f"{backend.label} did not run the model: {evidence.fallback}")
        return outputs[0] if is_one_call(inputs) else outputs
