"""What every file reader yields, and what it needs to know about the model."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import Tensor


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
class Needs:
    """What a model expects of a picture or a sound."""

    channels: int | None = None
    fit: Callable[[Image], Tensor] | None = None
    """The model's own resize and crop, giving uint8 (channels, height, width)."""
    size: tuple[int, ...] | None = None
    """The shape that `fit` gives. An array that has it already is left as it is."""
    sound: Listening | None = None
