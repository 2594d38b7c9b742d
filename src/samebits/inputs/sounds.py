"""Decode one sound file, whole or not at all. libsndfile alone stops early on many files, and does not say so."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from samebits.errors import UsageError, brief, optional_module

SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".w64", ".caf", ".au", ".sph"}
UNREADABLE = {".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3", ".ape", ".wv", ".spx", ".mp2", ".mka", ".weba"}
"""Sound all the same, so a folder that has them must not seem to have been checked whole."""
UNREADABLE |= {".webm", ".mp4", ".mov", ".mkv", ".avi", ".3gp"}
MIN_RATE, MAX_RATE = 4_000, 384_000
MAX_CHANNELS = 16
_CUT = "it is cut short"
_NO_LENGTH = 2**63 - 1
_PIPED = 0x7F000000
"""A program that writes to a pipe cannot go back to the header, and leaves a size of at least this in it."""
_SHORT_CHUNK = re.compile(r"(?:data|SSND|Riff size|riff|Data Size) *: (\d+) \(should be (\d+)\)")
_MP3_SLACK = 3000
"""More than two MPEG frames, in bytes and in samples. Encoders pad with less."""


@contextmanager
def _opened(file: Path) -> Iterator[tuple[Any, BinaryIO]]:
    soundfile = optional_module("soundfile", "audio")
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            # soundfile seeks after each read of a seekable file, and a seek garbles the next frames of an MP3.
            sound.seekable = lambda: False
            yield sound, stream
    except (soundfile.LibsndfileError, OSError, ValueError) as error:
        cause = getattr(error, "error_string", None) or brief(error).removeprefix("ValueError: ")
        raise UsageError(
            f"Cannot read the sound {file} ({cause.rstrip('.')}): save it again as WAV or FLAC, or remove it."
        ) from None


def measure(file: Path) -> tuple[int, int]:
    """Its sample rate and its number of frames. An MP3's number may be an estimate."""
    with _opened(file) as (sound, stream):
        if not MIN_RATE <= sound.samplerate <= MAX_RATE:
            raise ValueError(f"its rate is {sound.samplerate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}")
        if sound.channels > MAX_CHANNELS:
            raise ValueError(f"it has more than {MAX_CHANNELS} channels")
        for claimed, found in _SHORT_CHUNK.findall(sound.extra_info):
            # Some programs count the header in the size of the data.
            if int(found) + 128 < int(claimed) < _PIPED:
                raise ValueError(_CUT)
        if sound.format == "OGG":
            _check_ogg_pages(stream)
        if sound.frames in (0, _NO_LENGTH):
            raise ValueError("it is empty, or its header gives no length")
        return sound.samplerate, sound.frames


def blocks(file: Path, frames: int) -> Iterator[Any]:
    """Float32 arrays of that many frames, mixed to one channel. The last may be shorter."""
    with _opened(file) as (sound, stream):
        decoded, ended = 0, False
        while not ended:
            block = sound.read(frames, dtype="float32", always_2d=True)
            decoded += len(block)
            if ended := len(block) < frames or decoded >= sound.frames:
                _check_end(sound, stream, decoded)
            if len(block):
                yield block.mean(1)


def _check_ogg_pages(stream: BinaryIO) -> None:
    size, start, begun = stream.seek(0, os.SEEK_END), stream.seek(0), 0
    while (header := stream.read(27)).startswith(b"OggS"):
        start += 27 + header[-1] + sum(stream.read(header[-1]))
        if start > size:
            raise ValueError(_CUT)
        begun += bool(header[5] & 2)
        if begun > 1:
            raise ValueError("it holds several streams, of which only one would be heard")
        stream.seek(start)


def _check_end(sound: Any, stream: BinaryIO, decoded: int) -> None:
    if sound.format != "MP3":
        if decoded < sound.frames:
            raise ValueError(_CUT)
        return
    # Decoding stops at the length that the first frame gives or suggests, which is too short for joined files.
    unread = re.split(b"APETAGEX|LYRICSBEGIN", stream.read(2**20))[0].strip(b"\0")
    if len(unread) > _MP3_SLACK:
        raise ValueError("it is longer than its header says")
    if not decoded or (decoded + _MP3_SLACK < sound.frames and _states_length(stream)):
        raise ValueError(_CUT)


def _states_length(stream: BinaryIO) -> bool:
    """Whether an MP3's first frame, after any ID3 tag, is a Xing header."""
    stream.seek(0)
    if (tag := stream.read(10)).startswith(b"ID3"):
        stream.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:]))), os.SEEK_CUR)
    return re.search(b"Xing|Info", stream.read(48)) is not None
