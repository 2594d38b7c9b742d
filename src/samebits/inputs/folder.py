"""A folder of pictures, at any depth, with optional labels in `labels.csv`."""

import os
import re
import unicodedata
from pathlib import Path

from samebits.errors import UsageError
from samebits.inputs.pictures import SUFFIXES, read_picture
from samebits.inputs.sample import ImageNeeds, Source
from samebits.inputs.tables import read_table


def open_folder(folder: Path, needs: ImageNeeds) -> Source:
    names = []
    for parent, children, files in os.walk(folder, followlinks=True):
        children[:] = [child for child in children if not child.startswith((".", "__MACOSX"))]
        pictures = [file for file in files if Path(file).suffix.lower() in SUFFIXES and not file.startswith(".")]
        names += [Path(parent, file).relative_to(folder).as_posix() for file in pictures]
    if not names:
        raise UsageError(f"The folder {folder} holds no images: name one with .png, .jpg or similar files in it.")
    names.sort()
    labels = _labels(folder, names)
    return Source(len(names), lambda: (read_picture(folder / name, name, labels.get(name), needs) for name in names))


def open_picture(file: Path, needs: ImageNeeds) -> Source:
    return Source(1, lambda: iter([read_picture(file, file.name, None, needs)]))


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
