"""The defences that `harden` tries. A new one is a function and a line in the table."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from samebits import floats
from samebits.backends.backend import Backend
from samebits.defences.calibration import calibrate
from samebits.defences.embedding import embedding_noise
from samebits.defences.exactness import exact
from samebits.defences.guarding import Guard, reference_for
from samebits.defences.noise import keyed_noise
from samebits.defences.serving import Forward
from samebits.defences.supervising import Supervisor
from samebits.defences.tuning import tuned
from samebits.errors import UsageError
from samebits.models.copying import inference_view
from samebits.tasks.table import margin_task
from samebits.tasks.task import Task
from samebits.workflows.hardening.subject import Deployment, HardeningTarget

Defended = tuple[Deployment, str]
"""With the lines to paste."""


def _margin_task(subject: HardeningTarget) -> tuple[Task, str]:
    """With the argument that names it."""
    if subject.task is None:
        raise UsageError("It needs an answer with a margin, and this model's task has none.")
    task = margin_task(subject.model, subject.task, on_prompts=False)
    return task, "" if task.name == "argmax" else f", answer={task.name!r}"


def _can_be_named(backend: Backend) -> bool:
    try:
        return Backend.parse(backend.label).runner is backend.runner
    except UsageError:
        return False


def _spelt(subject: HardeningTarget) -> tuple[str, str, str]:
    """Python for the validated and the served backend, and a comment on it. A callable has no string."""
    validated, served = (
        repr(each.label) if _can_be_named(each) else f"on[{place}]" for place, each in enumerate(subject.backends[:2])
    )
    comment = "" if all(map(_can_be_named, subject.backends)) else "  # on is the validated and the served backend"
    return validated, served, comment


def _as_forward(module: torch.nn.Module) -> Forward:
    return lambda call: call.on(module)


def _guard(subject: HardeningTarget) -> Defended:
    module, (task, option) = subject.model.module, _margin_task(subject)
    calibration = calibrate(
        module,
        reference_for(inference_view(module), "exact"),
        subject.plain.sides,
        subject.examples,
        task,
    )
    validated, served, comment = _spelt(subject)
    lines = f"served = sb.guard(model, inputs, on=[{validated}, {served}], serve={served}{option}){comment}"
    return subject.plain.behind(lambda forward: _as_forward(Guard(module, calibration, forward))), lines


def _exact(subject: HardeningTarget) -> Defended:
    return replace(subject.deploy(exact(subject.model)), model=subject.model), "served = sb.exact(model)"


def _supervisor(subject: HardeningTarget) -> Defended:
    (task, option), (validated, *served) = _margin_task(subject), subject.plain.forwards
    checked = [_as_forward(Supervisor(subject.model.module, validated, each, 1.0, task)) for each in served]
    first, second, comment = _spelt(subject)
    lines = f"served = sb.supervisor(model, {first}, serve={second}{option}){comment}"
    return replace(subject.plain, forwards=[validated, *checked]), lines


def _keyed_noise(subject: HardeningTarget) -> Defended:
    if not any(each.is_floating_point() for each in subject.examples[0].call.tensors.values()):
        raise UsageError("It needs floating-point inputs.")
    perturb = keyed_noise(subject.model.module, secrets.token_bytes(32)).perturb
    lines = "served = sb.keyed_noise(model, key=secret)"
    return subject.plain.behind(lambda forward: lambda call: forward(call.map(perturb))), lines


def _embedding_noise(subject: HardeningTarget) -> Defended:
    return subject.deploy(embedding_noise(subject.model, seed=subject.seed)), "served = sb.embedding_noise(model)"


def _batch_size(subject: HardeningTarget) -> Defended:
    size = 3 if any(each.options.get("batch") == 2 for each in subject.backends) else 2
    backends = [replace(each, options={**each.options, "batch": size}) for each in subject.backends]
    return subject.deploy(backends=backends), f"# Validate and serve in batches of {size}, filled up with copies."


def _precision(subject: HardeningTarget) -> Defended:
    if any("dtype" in each.options or each.runner.is_foreign(each.options) for each in subject.backends):
        raise UsageError("A backend fixes its own precision.")
    dtype = torch.float32 if subject.model.dtype in (torch.bfloat16, torch.float16) else torch.float64
    backends = [replace(each, options={**each.options, "dtype": dtype}) for each in subject.backends]
    return subject.deploy(backends=backends), f"served = model.to(torch.{floats.dtype_name(dtype)})"


def _fine_tuning(subject: HardeningTarget) -> Defended:
    _margin_task(subject)  # It refuses a model that has no answer to train toward.
    return subject.deploy(tuned(subject.model.module, subject.examples)), "served = sb.fine_tune(model, inputs)"


@dataclass(frozen=True)
class Candidate:
    apply: Callable[[HardeningTarget], Defended]
    proof: bool = False
    changes_model: bool = False
    serves_exact: bool = False
    """Whether any of its outputs come from the exact arithmetic."""


CANDIDATES = {
    "guard": Candidate(_guard, proof=True, serves_exact=True),
    "exact": Candidate(_exact, proof=True, changes_model=True, serves_exact=True),
    "supervisor": Candidate(_supervisor, proof=True),
    "keyed-noise": Candidate(_keyed_noise),
    "embedding-noise": Candidate(_embedding_noise, changes_model=True),
    "batch-size": Candidate(_batch_size),
    "precision": Candidate(_precision, changes_model=True),
    "fine-tuning": Candidate(_fine_tuning, changes_model=True),
}
