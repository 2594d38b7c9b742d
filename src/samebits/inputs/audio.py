"""Sound files, as the features of a speech model."""

import math
from collections.abc import Iterator
from pathlib import Path

from samebits.errors import UsageError, brief, optional_module
from samebits.inputs.sample import Listening, Sample, Source

SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"}
UNREADABLE = {".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4"}
"""Sound all the same, so a folder that has them must not seem to have been checked whole."""
MAX_RATE = 384_000
MAX_CHANNELS = 16


def open_clips(files: dict[str, Path], listening: Listening) -> Source:
    """A sample is as much of a file as the model hears at once, mixed to one channel at the model's rate."""
    soundfile, signal = optional_module("soundfile", "audio"), optional_module("scipy.signal", "audio")
    windows = {}
    for name, file in files.items():
        try:
            info = soundfile.info(file)
        except soundfile.SoundFileError as error:
            raise UsageError(f"Cannot read the sound {file} ({brief(error)}): save it again as WAV or FLAC.") from None
        if not info.frames or info.samplerate > MAX_RATE or info.channels > MAX_CHANNELS:
            raise UsageError(
                f"{file} is empty, or has over {MAX_RATE:,} Hz or {MAX_CHANNELS} channels: convert it, or remove it."
            )
        frames = listening.seconds * info.samplerate
        windows[name] = info.samplerate, frames, math.ceil(info.frames / frames)

    def read() -> Iterator[Sample]:
        for name, (rate, frames, count) in windows.items():
            for place, block in enumerate(soundfile.blocks(files[name], frames, dtype="float32", always_2d=True)):
                features = listening.features(signal.resample_poly(block.mean(1), listening.rate, rate))
                yield Sample(f"{name} from {place * listening.seconds} s" if count > 1 else name, {"0": features})

    return Source(sum(count for *_, count in windows.values()), read)
