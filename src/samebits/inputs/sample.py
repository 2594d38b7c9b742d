"""What every file reader yields, and what it needs to know about the model."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from samebits.errors import SamebitsError, UsageError, brief
from samebits.inputs.columns import LABEL_NAMES


@dataclass(frozen=True, eq=False)
class Sample:
    """One sample as stored, before the model's preprocessing. No tensor has a batch axis."""

    name: str
    values: dict[str, Tensor]
    """By keyword. The keys "0", "1", ... are positional arguments."""
    label: Tensor | None = None
    alone: bool = False
    """A saved chimera, which holds only at batch size 1."""


def is_saved_chimera(name: str, suffix: str) -> bool:
    """By the name that `save_chimeras` gives a file: the sample's index, its name and a digest."""
    return re.fullmatch(rf"(.*/)?\d{{5,}}-[\w-]*-[0-9a-f]{{8}}{re.escape(suffix)}", name) is not None


@dataclass(frozen=True)
class Source:
    """A file or folder of samples, read on demand."""

    count: int
    """Too high where an MP3's length can only be estimated."""
    read: Callable[[], Iterator[Sample]]


@dataclass(frozen=True)
class Listening:
    """What a speech model expects of a sound."""

    rate: int
    seconds: int
    """The most that it hears at once."""
    features: Callable[[Any], Tensor]
    """From one channel at that rate, as a float32 array, to the model's argument."""


@dataclass(frozen=True)
class InputSpec:
    """What a model expects of the samples that a file gives it."""

    channels: int | None = None
    fit: Callable[[Image], Tensor] | None = None
    """The model's own resize and crop, giving uint8 (channels, height, width)."""
    size: tuple[int, ...] | None = None
    """The shape that `fit` gives. An array that has it already is left as it is."""
    sound: Listening | None = None
    parameters: tuple[str, ...] = ()
    """The names of its inputs, in order."""
    features: int | None = None
    """The width of a row of features, where the model shows it."""

    def label_among(self, names: Iterable[str]) -> str | None:
        """The array or column that holds the labels. One that the model takes is an input, whatever its name."""
        free = {name.lower(): name for name in names if name not in self.parameters}
        return next((free[name] for name in LABEL_NAMES if name in free), None)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SamebitsError:
        raise
    except Exception as error:  # Each format's library has its own errors for a damaged file.
        raise UsageError(f"Cannot read {path} ({brief(error)}): save it again, or name another file.") from None
