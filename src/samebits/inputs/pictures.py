"""Decode one picture to pixels, and encode a chimera so that it decodes to the same ones."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from samebits.errors import UsageError, brief
from samebits.inputs.sample import InputSpec, Sample, Source

MAX_PIXELS = 80_000_000
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm"}
UNREADABLE = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".dcm"}
"""Pictures all the same, so a folder that has them must not seem to have been checked whole."""
# Naming the formats keeps a renamed file from reaching a plug-in, such as EPS, that runs another program.
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
_CHIMERA_KEY = "samebits-chimera-axes"


def open_picture(file: Path, needs: InputSpec) -> Source:
    return Source(1, lambda: iter([read_picture(file, file.name, None, needs)]))


def read_picture(file: Path | io.BytesIO, name: str, label: int | None, needs: InputSpec) -> Sample:
    answer = None if label is None else torch.tensor(label)
    try:
        with (
            # Given a path, Pillow maps the file, and then scrambles a grey TIFF that its tags turn sideways.
            file.open("rb") if isinstance(file, Path) else file as stream,
            warnings.catch_warnings(action="ignore"),
            Image.open(stream, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image.load()
            if axes := image.info.get(_CHIMERA_KEY):
                # It was found after the model's resize and crop, and a second pass would move it off the boundary.
                pixels = _pixels(image)
                return Sample(name, {"0": pixels[0] if axes == "2" else pixels}, answer, alone=True)
            ImageOps.exif_transpose(image, in_place=True)
            upright = _eight_bit(image)
            grey = needs.channels == 1 or (needs.channels is None and upright.mode in ("1", "L", "LA"))
            plain = upright.convert("L" if grey else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {name} ({brief(error)}): replace or remove it.") from None
    return Sample(name, {"0": needs.fit(plain) if needs.fit else _pixels(plain)}, answer)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, which belong in a .npy file")
    if not image.mode.startswith("I"):
        return image
    if image.mode == "I" and image.format not in ("PNG", "PPM"):
        raise ValueError("its pixels are signed or 32-bit integers of unknown range, which belong in a .npy file")
    # Pillow's own conversion clips 16-bit grey at 255 instead of scaling it.
    return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def is_picture(values: object) -> bool:
    """Whether PNG can hold it: uint8, as (height, width) or (1 or 3, height, width)."""
    if not isinstance(values, Tensor):
        return False
    return values.dtype == torch.uint8 and (values.ndim == 2 or (values.ndim == 3 and len(values) in (1, 3)))


def chimera_png(pixels: Tensor) -> bytes:
    planes = pixels if pixels.ndim == 3 else pixels[None]
    mark, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    mark.add_text(_CHIMERA_KEY, str(pixels.ndim))
    Image.fromarray(planes.permute(1, 2, 0).squeeze(2).numpy()).save(buffer, "PNG", pnginfo=mark)
    return buffer.getvalue()
