"""Open a path as samples, and batch those into calls."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from samebits.errors import UsageError
from samebits.inputs import arrays, audio, folder, pictures, sounds, table_files
from samebits.inputs.call import Call
from samebits.inputs.columns import chosen_names
from samebits.inputs.protection import remember_read
from samebits.inputs.sample import InputSpec, Sample, Source, reading
from samebits.inputs.table_samples import table_samples

BATCH = 16


def open_source(inputs: str | os.PathLike[str], needs: InputSpec, limit: int | None = None) -> Source:
    path = Path(inputs)
    if not path.exists():
        raise UsageError(f"The inputs {path} do not exist: check the path.")
    remember_read([path])
    has_columns = not path.is_dir() and path.suffix.lower() in (*arrays.READERS, *table_files.SUFFIXES)
    with reading(path):
        source = _open_columns(inputs, needs) if has_columns else _open_media(inputs, needs)

    def read() -> Iterator[Sample]:
        with reading(path):
            for sample in itertools.islice(source.read(), limit):
                yield _fitted(sample, needs) if has_columns else sample

    return Source(min(source.count, limit or source.count), read)


def _open_columns(inputs: str | os.PathLike[str], needs: InputSpec) -> Source:
    path, chosen = Path(inputs), chosen_names(inputs)
    if path.suffix.lower() in arrays.READERS:
        return arrays.open_arrays(path, needs, chosen)
    return table_samples(table_files.open_table(inputs), needs, chosen)


def _open_media(inputs: str | os.PathLike[str], needs: InputSpec) -> Source:
    path = Path(inputs)
    suffix = path.suffix.lower()
    if chosen_names(inputs):
        raise UsageError(f"{path} has no columns to choose from: drop --column.")
    if path.is_dir():
        return folder.open_folder(path, needs)
    if suffix in pictures.SUFFIXES:
        return pictures.open_picture(path, needs)
    if suffix in sounds.SUFFIXES:
        return audio.open_sound(path, needs)
    if suffix in pictures.UNREADABLE | sounds.UNREADABLE:
        raise UsageError(f"Cannot read {path}: convert a picture to PNG or JPEG, and a sound to WAV or FLAC.")
    endings = ", ".join([*arrays.READERS, *table_files.SUFFIXES])
    raise UsageError(f"Cannot read {path}: give a folder of images or sounds, or a file ending in {endings}.")


def _fitted(sample: Sample, needs: InputSpec) -> Sample:
    """Lay an array of pixels out as a model that starts with a convolution takes it."""
    values = sample.values.get("0")
    if values is None or len(sample.values) > 1 or needs.channels is None:
        return sample
    if values.ndim == 2 and needs.channels == 1:
        values = values[None]
    elif values.ndim == 3 and values.shape[0] != needs.channels == values.shape[2]:
        values = values.permute(2, 0, 1).contiguous()
    if needs.fit and pictures.is_picture(values) and not sample.alone and needs.size != tuple(values.shape):
        values = needs.fit(Image.fromarray(values.permute(1, 2, 0).squeeze(2).numpy()))
    return replace(sample, values={"0": values})


def batches(samples: Iterable[Sample], prepare: Callable[[Tensor], Tensor]) -> Iterator[Call]:
    """Stack runs of samples with equal shapes. `prepare` turns a stored batch into what the model takes."""

    def layout(sample: Sample) -> object:
        return [(value.shape, value.dtype) for value in sample.values.values()], sample.alone, sample.label is None

    for _, run in itertools.groupby(samples, layout):
        for first in run:
            group = [first, *itertools.islice(run, 0 if first.alone else BATCH - 1)]  # noqa: B031
            values = {key: prepare(torch.stack([sample.values[key] for sample in group])) for key in first.values}
            labels = [sample.label for sample in group if sample.label is not None]
            args = tuple(values.pop(key) for key in sorted(filter(str.isdecimal, values), key=int))
            yield Call(args, values, torch.stack(labels) if labels else None, alone=first.alone)
