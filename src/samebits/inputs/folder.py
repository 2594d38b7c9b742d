"""A folder of sounds, or of pictures with optional labels in `labels.csv`, at any depth."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from samebits.errors import UsageError
from samebits.inputs import audio
from samebits.inputs.arrays import open_npy
from samebits.inputs.pictures import SUFFIXES, UNREADABLE, read_picture
from samebits.inputs.sample import Needs, Sample, Source
from samebits.inputs.tables import read_table
from samebits.trees import MAX_DEPTH

_SAVED_ARRAY = re.compile(r"(.*/)?\d{5,}-[\w-]*-[0-9a-f]{8}\.npy")
"""The name of a saved chimera that is no picture."""


def open_folder(folder: Path, needs: Needs) -> Source:
    files = sorted(_files(folder, ()))
    if needs.sound and (_ending_in(audio.SUFFIXES, files) or not any(map(_SAVED_ARRAY.fullmatch, files))):
        if foreign := _ending_in(audio.UNREADABLE, files):
            raise UsageError(
                f"Cannot read the sound {foreign[0]} in {folder}: convert it to WAV or FLAC, or remove it."
            )
        if not (clips := _ending_in(audio.SUFFIXES, files)):
            raise UsageError(f"The folder {folder} holds no sound: name one with .wav, .flac or similar files in it.")
        return audio.open_clips({name: folder / name for name in clips}, needs.sound)
    if foreign := _ending_in(UNREADABLE, files):
        raise UsageError(f"Cannot read the image {foreign[0]} in {folder}: convert it to PNG or JPEG, or remove it.")
    names = [name for name in files if Path(name).suffix.lower() in SUFFIXES or _SAVED_ARRAY.fullmatch(name)]
    if not names:
        raise UsageError(f"The folder {folder} holds no images: name one with .png, .jpg or similar files in it.")
    labels = _labels(folder, names)

    def read(name: str) -> Sample:
        if name.endswith(".npy"):
            return replace(next(open_npy(folder / name, needs).read()), name=name, alone=True)
        return read_picture(folder / name, name, labels.get(name), needs)

    return Source(len(names), lambda: map(read, names))


def _ending_in(suffixes: set[str], names: list[str]) -> list[str]:
    return [name for name in names if Path(name).suffix.lower() in suffixes]


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, except one that leads back to a folder above it."""
    if len(above) > MAX_DEPTH:
        raise UsageError(f"{folder} lies more than {MAX_DEPTH} folders deep: move its images up.")
    above = (*above, folder.resolve())
    for entry in os.scandir(folder):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield entry.name
        elif Path(entry).resolve() not in above:
            yield from (f"{entry.name}/{name}" for name in _files(Path(entry), above))


def open_picture(file: Path, needs: Needs) -> Source:
    return Source(1, lambda: iter([read_picture(file, file.name, None, needs)]))


def open_sound(file: Path, needs: Needs) -> Source:
    if needs.sound is None:
        raise UsageError(f"{file} is a sound, and the model takes none: name a Whisper model, or give it arrays.")
    return audio.open_clips({file.name: file}, needs.sound)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").removeprefix("./"))


def _labels(folder: Path, names: list[str]) -> dict[str, int]:
    table = next((file for file in folder.iterdir() if file.name.lower() == "labels.csv"), None)
    if table is None:
        return {}
    listed: dict[str, int] = {}
    for line, row in read_table(table, ("file", "label")):
        # NumPy and spreadsheets write 44 as 44.0, 44,00 or 4.4e+01.
        text = re.sub(r",0{1,2}$", "", row["label"].strip())
        number = float(text) if re.fullmatch(r"\d{1,9}(\.\d*)?([eE]\+?0?\d)?", text) else 0.5
        if not number.is_integer():
            raise UsageError(f"Line {line} of {table} has the label {row['label']!r}: write the class's index.")
        if listed.setdefault(_key(row["file"]), int(number)) != int(number):
            raise UsageError(f"Line {line} of {table} gives {row['file']} a second label: keep one.")
    if missing := next((name for name in names if _key(name) not in listed), None):
        raise UsageError(f"{table} has no row for {missing}: add one, or remove the image.")
    return {name: listed[_key(name)] for name in names}
