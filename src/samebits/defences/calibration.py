"""How far the backends' scores lie from a reference, on the user's inputs."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from samebits import floats, progress
from samebits.backends.backend import Backend
from samebits.defences.arithmetic import VERSIONS
from samebits.defences.exactness import Exact
from samebits.defences.examples import Example, plainly, scores_of
from samebits.defences.serving import require_real
from samebits.errors import CannotRun, UsageError, brief
from samebits.execution.executor import Executor
from samebits.files import write_atomically
from samebits.models.copying import weights_digest
from samebits.tasks.task import Task

FORMAT_VERSION = 2
SAFETY = 16
"""The distance that the guard allows for, as a multiple of the largest one seen."""
_MOST_BYTES = 2**16


@dataclass(frozen=True)
class Calibration:
    distance: float
    """The largest difference between a backend's score and the reference's."""
    scale: float
    """The largest score. Larger scores are allowed a proportionally larger distance."""
    samples: int
    backends: tuple[str, ...]
    answer: str
    weights: str
    arithmetic: int | None = 1
    """The version of the exact model that was the reference, or None for the plain model. Format 1 knew only 1."""

    def allowance(self, scores: Tensor) -> Tensor:
        """For each sample, how far its scores may lie from the reference's."""
        size = scores.detach().reshape(len(scores), -1).abs().nan_to_num_(0, 0).amax(1).double()
        return (size / self.scale).clamp_(min=1) * (SAFETY * self.distance)

    def require_covers(self, model: nn.Module, backends: Iterable[Backend]) -> None:
        if self.weights != weights_digest(model):
            raise UsageError("The calibration was made with other weights: calibrate again.")
        if missing := next((each.label for each in backends if each.label not in self.backends), None):
            raise UsageError(f"The calibration does not cover {missing}: calibrate again with it.")

    def covers_dtype(self, dtype: torch.dtype) -> bool:
        spellings = f"dtype={floats.dtype_option(dtype)}", f"dtype={floats.dtype_name(dtype)}"
        return any(spelling in label for label in self.backends for spelling in spellings)

    def save(self, file: str | os.PathLike[str]) -> None:
        write_atomically(Path(file), json.dumps({"samebits_guard": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> "Calibration":
        try:
            if Path(file).stat().st_size > _MOST_BYTES:
                raise ValueError("it is too large")
            stored = json.loads(Path(file).read_bytes())
            if (version := stored.pop("samebits_guard")) not in (1, FORMAT_VERSION):
                raise UsageError(f"{file} has format {version!r}, from a newer samebits: upgrade, or calibrate again.")
            found = cls(**stored | {"backends": tuple(stored["backends"])})
            if not (0 < found.distance < math.inf and 0 < found.scale < math.inf):
                raise ValueError("its distance and scale must be positive numbers")
            if found.arithmetic not in (None, *VERSIONS):
                raise ValueError(f"there is no arithmetic of version {found.arithmetic!r}")
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"Cannot read the calibration {file} ({brief(error)}): calibrate again.") from None
        return found


def calibrate(
    model: nn.Module, reference: nn.Module, sides: Sequence[Executor], examples: Iterable[Example], task: Task
) -> Calibration:
    distance = scale = 0.0
    samples = 0
    with progress.task("Calibrating") as advance:
        for call in (each.call for each in examples):
            truth = scores_of(plainly(reference, call)).cpu()
            if not truth.is_floating_point() or truth.shape[:1] != (call.samples,):
                raise UsageError("The guard needs floating-point scores with samples first: return the logits.")
            task.margin({"": truth})
            for side in sides:
                found = scores_of(side.run(call))
                gap = floats.distance(found, truth).max() if found.shape == truth.shape else math.inf
                if gap == math.inf:
                    raise CannotRun(f"{side.backend.label} is at fault, which no guard mends: run samebits compare.")
                distance = max(distance, float(gap))
            scale = max(scale, float(truth.abs().nan_to_num(0, 0).max()))
            # Backends that agree on these inputs may still round the last bit differently on others.
            distance, samples = max(distance, scale * floats.epsilon(truth.dtype)), samples + call.samples
            advance(call.samples)
    require_real(sides)
    if not scale:
        raise UsageError("Every score is zero, NaN or infinite, which shows no rounding: calibrate on real inputs.")
    labels = tuple(side.backend.label for side in sides)
    arithmetic = reference.version if isinstance(reference, Exact) else None
    return Calibration(distance, scale, samples, labels, task.name, weights_digest(model), arithmetic)
