"""The inputs that count as valid, as a lattice of whole-number coordinates around each sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.errors import UsageError
from samebits.models.model import Model

Point = NDArray[np.float64]
"""Flat lattice coordinates. A valid input has whole numbers."""
PerFeature = float | Sequence[float] | Tensor
_PIXELS = (torch.uint8, torch.uint16)
_FLOAT_STEPS = 2**14


@dataclass(frozen=True)
class Domain:
    """Which inputs a search may use. Without one, uint8 and uint16 samples are images and floats are free.

    `step`, `low`, `high` and `max_change` are in the inputs' own units, as one number or one for each feature.
    With `step`, a feature moves by whole steps from its value in the sample; a step of 0 holds it fixed.
    """

    step: PerFeature | None = None
    low: PerFeature | None = None
    high: PerFeature | None = None
    max_change: PerFeature | None = None


class Space:
    """One sample's lattice: `start` is the sample, and valid points lie from `low` to `high`."""

    def __init__(self, sample: Tensor, domain: Domain, model: Model) -> None:
        self.sample, self._model = sample, model
        self._pixels = sample.dtype in _PIXELS
        if not (self._pixels or sample.is_floating_point()) or not sample.double().isfinite().all():
            raise UsageError(f"Cannot search around {sample.dtype} samples: give uint8, uint16 or finite floats.")
        values = sample.double().flatten().numpy()
        size = float(np.abs(values).max()) or 1.0
        step = self._per_feature(domain.step, 1 if self._pixels else size / _FLOAT_STEPS)
        low = self._per_feature(domain.low, 0 if self._pixels else -np.inf)
        high = self._per_feature(domain.high, torch.iinfo(sample.dtype).max if self._pixels else np.inf)
        reach = self._per_feature(domain.max_change, np.inf if self._pixels else np.maximum(4 * size, 64 * step))
        if self._pixels:
            low, high = low.clip(0), high.clip(max=torch.iinfo(sample.dtype).max)
        if (step < 0).any() or (reach < 0).any() or (self._pixels and (step % 1).any()):
            raise UsageError("A step or a largest change is negative, or a pixel's step is not whole: correct it.")
        # Bounds typed in decimal may miss a float32 sample by its own rounding.
        slack = 0 if self._pixels else np.abs(values) * torch.finfo(sample.dtype).eps
        if ((values < low - slack) | (values > high + slack)).any():
            raise UsageError("A sample lies outside the domain: widen low and high.")
        moving, unit = step > 0, np.where(step > 0, step, 1)
        self.start: Point = np.zeros(len(values))
        self.low: Point = -np.floor(np.minimum(values - low + slack, reach) / unit + 1e-9) * moving
        self.high: Point = np.floor(np.minimum(high - values + slack, reach) / unit + 1e-9) * moving
        self.levels = float((self.high - self.low).max())
        self._origin, self._step = torch.from_numpy(values), torch.from_numpy(step)

    def _per_feature(self, given: PerFeature | None, default: float | Point) -> Point:
        if given is None:
            return np.broadcast_to(default, self.sample.numel()).astype(np.float64)
        try:
            return np.broadcast_to(np.asarray(given, np.float64), self.sample.shape).flatten()
        except ValueError:
            raise UsageError(
                f"The domain's values do not fit samples of shape {tuple(self.sample.shape)}: "
                "give one number, or one for each feature."
            ) from None

    def quantise(self, point: Point) -> Point:
        return np.rint(point).clip(self.low, self.high)

    def locate(self, sample: Tensor) -> Point:
        """The coordinates of another sample, within this one's bounds."""
        offsets = (sample.double().flatten() - self._origin) / self._step
        return self.quantise(offsets.nan_to_num(0, 0, 0).numpy())

    def stored(self, point: Point) -> Tensor:
        """A valid point as a file would hold it, in the sample's shape and dtype."""
        return (
            torch.addcmul(self._origin, torch.from_numpy(point), self._step)
            .to(self.sample.dtype)
            .view(self.sample.shape)
        )

    def feed(self, point: Tensor) -> Tensor:
        """The model's argument for any point, with a batch axis. At a valid point it equals that of `stored`."""
        values = torch.addcmul(self._origin, point, self._step).view(1, *self.sample.shape)
        if self._pixels:
            return self._model.from_unit(values.float() / torch.iinfo(self.sample.dtype).max)
        return self._model.prepare(values.to(self.sample.dtype))
