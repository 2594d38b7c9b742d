"""A folder of sounds, or of pictures with optional labels in `labels.csv`, at any depth."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from samebits.errors import UsageError
from samebits.inputs import pictures, sounds
from samebits.inputs.arrays import open_arrays
from samebits.inputs.audio import open_clip
from samebits.inputs.columns import plain_name
from samebits.inputs.csv_files import open_csv
from samebits.inputs.sample import InputSpec, Listening, Sample, Source, is_saved_chimera
from samebits.trees import MAX_DEPTH


def open_folder(folder: Path, needs: InputSpec) -> Source:
    """Sounds for a model that takes them, and else pictures. Saved chimeras count as either."""
    files = sorted(_files(folder, ()))
    kind, reader, formats = ("sound", sounds, "WAV or FLAC") if needs.sound else ("image", pictures, "PNG or JPEG")
    if foreign := next((name for name in files if _suffix(name) in reader.UNREADABLE), None):
        raise UsageError(f"Cannot read the {kind} {foreign} in {folder}: convert it to {formats}, or remove it.")
    names = [name for name in files if _suffix(name) in reader.SUFFIXES or is_saved_chimera(name, ".npy")]
    if not names:
        raise UsageError(f"The folder {folder} holds no {kind}s: name one with {formats} files in it.")
    return _sounds(folder, names, needs.sound) if needs.sound else _pictures(folder, names, needs)


def _sounds(folder: Path, names: list[str], listening: Listening) -> Source:
    def source(name: str) -> Source:
        if _suffix(name) == ".npy":
            return Source(1, lambda: iter([_saved_array(folder, name)]))
        return open_clip(folder / name, name, listening)

    clips = [source(name) for name in names]
    return Source(sum(each.count for each in clips), lambda: (sample for each in clips for sample in each.read()))


def _pictures(folder: Path, names: list[str], needs: InputSpec) -> Source:
    labels = _labels(folder, names)

    def read(name: str) -> Sample:
        if _suffix(name) == ".npy":
            return _saved_array(folder, name)
        return pictures.read_picture(folder / name, name, labels.get(name), needs)

    return Source(len(names), lambda: map(read, names))


def _saved_array(folder: Path, name: str) -> Sample:
    return replace(next(open_arrays(folder / name, InputSpec()).read()), name=name, alone=True)


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, except one that leads back to a folder above it."""
    if len(above) > MAX_DEPTH:
        raise UsageError(f"{folder} lies more than {MAX_DEPTH} folders deep: move its files up.")
    above = (*above, folder.resolve())
    for entry in os.scandir(folder):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield entry.name
        elif Path(entry).resolve() not in above:
            yield from (f"{entry.name}/{name}" for name in _files(Path(entry), above))


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").removeprefix("./"))


def _label_rows(file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    table = open_csv(file, ("file", "label"))
    if not {"file", "label"} <= set(map(plain_name, table.kinds)):
        raise UsageError(f"{file} has no header row: add one that names the columns file and label.")
    for line, cells in table.rows([*table.kinds]):
        yield line.capitalize(), {plain_name(name): cell for name, cell in cells.items()}


def _labels(folder: Path, names: list[str]) -> dict[str, int]:
    table = next((file for file in folder.iterdir() if file.name.lower() == "labels.csv"), None)
    if table is None:
        return {}
    listed: dict[str, int] = {}
    for line, row in _label_rows(table):
        # NumPy and spreadsheets write 44 as 44.0, 44,00 or 4.4e+01.
        text = re.sub(r",0{1,2}$", "", row["label"].strip())
        number = float(text) if re.fullmatch(r"\d{1,9}(\.\d*)?([eE]\+?0?\d)?", text) else 0.5
        if not number.is_integer():
            raise UsageError(f"{line} of {table} has the label {row['label']!r}: write the class's index.")
        if listed.setdefault(_key(row["file"]), int(number)) != int(number):
            raise UsageError(f"{line} of {table} gives {row['file']} a second label: keep one.")
    if missing := next((name for name in names if _key(name) not in listed), None):
        raise UsageError(f"{table} has no row for {missing}: add one, or remove the image.")
    return {name: listed[_key(name)] for name in names}
