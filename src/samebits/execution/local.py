"""A backend that runs in this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits import floats, progress, trees
from samebits.backends.backend import Backend
from samebits.backends.options import FOR_PROMPTS
from samebits.backends.runner import Evidence
from samebits.errors import Crashed, SamebitsError, UsageError, brief
from samebits.execution.own_file import module_for
from samebits.inputs.call import Call, Forward
from samebits.models.effects import Buffers, side_effects
from samebits.models.model import Model
from samebits.models.weights import HeldModel, Holding
from samebits.tasks.driving import Output


def asked_dtype(backend: Backend, model: Model, call: Call) -> torch.dtype:
    """The backend's `dtype=`, or else the precision of the weights, or else that of the inputs."""
    given = (tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point())
    dtype: torch.dtype = backend.options.get("dtype") or model.dtype or next(given, torch.float32)
    return dtype


class LocalExecutor:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        example: Call,
        announce: Callable[[str], AbstractContextManager[object]] = progress.task,
        holding: Holding = "private",
    ) -> None:
        self.backend = backend
        options, foreign = backend.options, backend.runner.is_foreign(backend.options)
        self._dtype, self._device = None if foreign else options.get("dtype"), options.get("device")
        if not backend.runner.leaves_weights:
            holding = "private"
        self._held = HeldModel(module_for(backend, model), holding, self._dtype, self._device)
        module = self._held.module
        if "attention" in options:
            _set_attention(module, options["attention"])
        if example.procedure is not None and not example.procedure.keeps_state:
            # Each batch of prompts has another length, and static shapes would compile for each.
            options = {"dynamic": True, **options}
        elif idle := options.keys() & FOR_PROMPTS.keys():
            raise UsageError(f"{min(idle)}= has no effect on tensors: drop it, or give a text model prompts.")
        self._serving = options if backend.runner.keeps_cache else {**options, "cache": None}
        self.runner = backend.runner(module, options, asked_dtype(backend, model, example))
        self.runner.announce = announce
        self._buffers = Buffers(self.runner.module)
        self._batches: set[int] = set()
        self._handed_out: tuple[Any, dict[str, int]] = None, {}
        self._overwritten: dict[str, None] = {}

    def place(self, call: Call) -> Call:
        """The call in this backend's precision and on its device."""
        return call.to(self._dtype, self._device)

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        given = self.place(call)
        used = given.copy()
        # A decoding loop writes to the cache that the last step returned, and is meant to.
        watch = call.procedure is None or call.procedure.keeps_state
        output = self._forward(used, sizes, self._watched if watch else self.runner.forward)
        effects = side_effects(given, used, self._buffers)
        return Output(output, {path: values.detach().cpu() for path, values in effects.items()}, (*self._overwritten,))

    def run(self, call: Call) -> Any:
        return self._forward(self.place(call).copy(), None, self.runner.forward)

    def _watched(self, call: Call) -> Any:
        """Hold each output as a caller would, to see whether the next call writes to it."""
        (earlier, before), output = self._handed_out, self.runner.forward(call)
        after = _checksums(earlier)
        self._overwritten |= dict.fromkeys(path for path in before if after.get(path) != before[path])
        self._handed_out = output, _checksums(output)
        return output

    def _forward(self, call: Call, sizes: Sequence[int] | None, forward: Forward) -> Any:
        cut = self.backend.options.get("batch") or sizes
        parts = call.split(cut) if cut else [call]
        outputs = []
        for part in parts:
            self._batches.add(part.samples)
            try:
                with self._held.loaded():
                    output = part.procedure.serve(forward, part, self._serving) if part.procedure else forward(part)
                # The copy outlives the next call, which overwrites a CUDA graph's outputs.
                outputs.append(trees.copied(output, torch.device("cpu")))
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


def _checksums(output: Any) -> dict[str, int]:
    # PyTorch refuses to read a CUDA graph's output after the next call.
    return {path: floats.checksum(values) for path, values in trees.leaves(output).items() if values.is_cpu}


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
    if all(trees.lists_samples(output, part.samples) for output, part in zip(outputs, parts, strict=True)):
        return [entry for output in outputs for entry in output]
    columns: list[tuple[Tensor, ...]] = list(zip(*(trees.leaves(each).values() for each in outputs), strict=False))
    for column in columns:
        if any(each.shape != (part.samples, *column[0].shape[1:]) for each, part in zip(column, parts, strict=True)):
            raise UsageError(
                f"An output of shape {tuple(column[0].shape)} does not have the samples on its first axis, "
                "so its batches cannot be joined: drop batch=, or return one row for each sample."
            )
    return trees.rebuild(outputs[0], map(torch.cat, columns))
