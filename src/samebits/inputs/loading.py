"""Open a path as samples, and batch those into calls."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from samebits.errors import SamebitsError, UsageError, brief
from samebits.inputs import arrays, audio, folder, parquet, pictures, sounds
from samebits.inputs.call import Call
from samebits.inputs.sample import Needs, Sample, Source

BATCH = 16
READERS: dict[str, Callable[[Path, Needs], Source]] = {
    ".npy": arrays.open_npy,
    ".npz": arrays.open_npz,
    ".safetensors": arrays.open_safetensors,
    ".parquet": parquet.open_parquet,
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SamebitsError:
        raise
    except Exception as error:  # Each format's library has its own errors for a damaged file.
        raise UsageError(f"Cannot read {path} ({brief(error)}): save it again, or name another file.") from None


def open_source(path: Path, needs: Needs, limit: int | None = None) -> Source:
    suffix = path.suffix.lower()
    if not path.exists():
        raise UsageError(f"The inputs {path} do not exist: check the path.")
    reader: Callable[[Path, Needs], Source]
    if path.is_dir():
        reader = folder.open_folder
    elif suffix in pictures.SUFFIXES:
        reader = pictures.open_picture
    elif suffix in sounds.SUFFIXES:
        reader = audio.open_sound
    elif suffix in READERS:
        reader = READERS[suffix]
    elif suffix in pictures.UNREADABLE | sounds.UNREADABLE:
        raise UsageError(f"Cannot read {path}: convert a picture to PNG or JPEG, and a sound to WAV or FLAC.")
    else:
        raise UsageError(
            f"Cannot read {path}: give a folder of images or sounds, a file ending in {', '.join(READERS)}, "
            "or prompts in .txt, .jsonl or .csv."
        )
    with _reading(path):
        source = reader(path, needs)

    def read() -> Iterator[Sample]:
        with _reading(path):
            for sample in itertools.islice(source.read(), limit):
                yield _fitted(sample, needs) if suffix in READERS else sample

    return Source(min(source.count, limit or source.count), read)


def _fitted(sample: Sample, needs: Needs) -> Sample:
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


def batches(
    samples: Iterable[Sample], prepare: Callable[[Tensor], Tensor], complete: Callable[[Call], Call] | None = None
) -> Iterator[Call]:
    """Stack runs of samples with equal shapes. `prepare` turns a stored batch into what the model takes.

    `complete` adds arguments that no file holds. A saved chimera gets none, since it holds only as it was found.
    """

    def layout(sample: Sample) -> object:
        return [(value.shape, value.dtype) for value in sample.values.values()], sample.alone, sample.label is None

    for _, run in itertools.groupby(samples, layout):
        for first in run:
            group = [first, *itertools.islice(run, 0 if first.alone else BATCH - 1)]  # noqa: B031
            values = {key: prepare(torch.stack([sample.values[key] for sample in group])) for key in first.values}
            labels = [sample.label for sample in group if sample.label is not None]
            args = tuple(values.pop(key) for key in sorted(filter(str.isdecimal, values), key=int))
            call = Call(args, values, torch.stack(labels) if labels else None)
            yield complete(call) if complete and not first.alone else call
