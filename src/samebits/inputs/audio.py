"""Sound files, as the features of a speech model."""

import math
from collections.abc import Iterator
from pathlib import Path

from samebits.errors import UsageError, optional_module
from samebits.inputs import sounds
from samebits.inputs.sample import InputSpec, Listening, Sample, Source


def open_sound(file: Path, needs: InputSpec) -> Source:
    if needs.sound is None:
        raise UsageError(f"{file} is a sound, and the model takes none: name a speech model, or give it arrays.")
    return open_clip(file, file.name, needs.sound)


def open_clip(file: Path, name: str, listening: Listening) -> Source:
    """A sample is as much of the file as the model hears at once, mixed to one channel at the model's rate."""
    signal = optional_module("scipy.signal", "audio")
    rate, frames = sounds.measure(file)
    window = listening.seconds * rate

    def read() -> Iterator[Sample]:
        for place, block in enumerate(sounds.blocks(file, window)):
            features = listening.features(signal.resample_poly(block, listening.rate, rate))
            # NaN in the inputs excuses NaN in the outputs, so such a sample would pass without being compared.
            if not features.isfinite().all():
                raise UsageError(f"The sound {file} holds NaN, infinite or huge values: repair it, or remove it.")
            yield Sample(f"{name} from {place * listening.seconds} s" if frames > window else name, {"0": features})

    return Source(math.ceil(frames / window), read)
