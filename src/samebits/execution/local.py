"""One side of a comparison: a backend with its own copy of the model, in this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from samebits import progress, trees
from samebits.backends.backend import Backend
from samebits.backends.options import FOR_PROMPTS
from samebits.backends.runner import Evidence
from samebits.errors import Crashed, SamebitsError, UsageError, brief
from samebits.execution.own_file import module_for
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.models.effects import Buffers, side_effects
from samebits.models.model import Model


@dataclass(frozen=True)
class Observation:
    output: Any
    effects: trees.Leaves = field(default_factory=dict)
    """The inputs and buffers that the call changed, with their new values."""


class Side(Protocol):
    backend: Backend

    def observe(self, call: Call, sizes: Sequence[int] | None = None) -> Observation:
        """Run a call from the model's initial state. `sizes` are the calls that it was joined from."""

    def run(self, call: Call) -> Any:
        """Run a call and nothing more: buffers keep what it writes."""

    def evidence(self) -> Evidence | None:
        """None if it never ran."""

    def close(self) -> None: ...


def asked_dtype(backend: Backend, model: Model, call: Call) -> torch.dtype:
    """The backend's `dtype=`, or else the precision of the weights, or else that of the inputs."""
    given = (tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point())
    dtype: torch.dtype = backend.options.get("dtype") or model.dtype or next(given, torch.float32)
    return dtype


class LocalSide:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        example: Call,
        announce: Callable[[str], AbstractContextManager[object]] = progress.task,
    ) -> None:
        self.backend = backend
        options, foreign = backend.options, backend.runner.is_foreign(backend.options)
        self._dtype, self._device = None if foreign else options.get("dtype"), options.get("device")
        module = private_copy(module_for(backend, model), self._dtype, self._device)
        if "attention" in options:
            _set_attention(module, options["attention"])
        if example.procedure is not None:
            # Each batch of prompts has another length, and static shapes would compile for each.
            options = {"dynamic": True, **options}
        elif idle := options.keys() & FOR_PROMPTS.keys():
            raise UsageError(f"{min(idle)}= has no effect on tensors: drop it, or give a text model prompts.")
        self._serving = options if backend.runner.keeps_cache else {**options, "cache": None}
        self.runner = backend.runner(module, options, asked_dtype(backend, model, example))
        self.runner.announce = announce
        self._buffers = Buffers(self.runner.module)
        self._batches: set[int] = set()

    def place(self, call: Call) -> Call:
        """The call in this backend's precision and on its device."""
        return call.to(self._dtype, self._device)

    def observe(self, call: Call, sizes: Sequence[int] | None = None) -> Observation:
        given = self.place(call)
        used = given.copy()
        output = self._forward(used, sizes)
        effects = side_effects(given, used, self._buffers)
        return Observation(output, {path: each.detach().cpu() for path, each in effects.items()})

    def run(self, call: Call) -> Any:
        return self._forward(self.place(call).copy(), None)

    def _forward(self, call: Call, sizes: Sequence[int] | None) -> Any:
        cut = self.backend.options.get("batch") or sizes
        parts = call.split(cut) if cut else [call]
        outputs = []
        for part in parts:
            self._batches.add(part.samples)
            try:
                forward, procedure = self.runner.forward, part.procedure
                output = procedure.serve(forward, part, self._serving) if procedure else forward(part)
                # The copy outlives the next call, which overwrites a CUDA graph's outputs.
                outputs.append(trees.map_tensors(output, lambda tensor: tensor.detach().to("cpu", copy=True)))
            except SamebitsError:
                raise
            except (Exception, SystemExit) as error:
                raise Crashed(brief(error)) from error
        return outputs[0] if len(parts) == 1 else _joined(outputs, parts)

    def evidence(self) -> Evidence:
        evidence = self.runner.evidence()
        sizes = ", ".join(map(str, sorted(self._batches)[:8]))
        return replace(evidence, details=evidence.details | {"batch sizes": sizes})

    def close(self) -> None:
        pass


def _set_attention(module: Any, kind: str) -> None:
    try:
        module.set_attn_implementation(kind)
        if module.config._attn_implementation != kind:
            raise ValueError("the model kept its own")
    except (AttributeError, ValueError, ImportError) as error:
        raise UsageError(
            f"Cannot set attention={kind} ({brief(error)}): it needs a Hugging Face model that has it."
        ) from None


def _joined(outputs: list[Any], parts: list[Call]) -> Any:
    columns: list[tuple[Tensor, ...]] = list(zip(*(trees.leaves(each).values() for each in outputs), strict=False))
    for column in columns:
        if any(each.shape != (part.samples, *column[0].shape[1:]) for each, part in zip(column, parts, strict=True)):
            raise UsageError(
                f"An output of shape {tuple(column[0].shape)} does not have the samples on its first axis, "
                "so its batches cannot be joined: drop batch=, or return one row for each sample."
            )
    return trees.rebuild(outputs[0], map(torch.cat, columns))
