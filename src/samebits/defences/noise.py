"""Keyed noise (section 5 of the chimera paper): move each input by a secret, repeatable amount."""

import hashlib
import itertools
import os
import weakref
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from samebits import floats, trees
from samebits.errors import UsageError
from samebits.models.copying import Wrapper
from samebits.models.loading import ModelLike, load_model

KEY_VARIABLE = "SAMEBITS_KEY"
MAX_ULPS = 2**23
KeyLike = bytes | str | os.PathLike[str] | None


class _Key:
    """Holds the secret. Compiled graphs, logs and state dicts see only its handle."""

    __slots__ = ("__weakref__", "_hash", "handle")
    _serial = itertools.count()

    def __init__(self, secret: bytes) -> None:
        self._hash = hashlib.shake_256(b"samebits keyed noise 1\0" + len(secret).to_bytes(8, "little") + secret)
        self.handle = next(self._serial)
        _KEYS[self.handle] = self

    def stream(self, message: bytes, length: int) -> bytes:
        keyed = self._hash.copy()
        keyed.update(message)
        return keyed.digest(length)

    def __deepcopy__(self, memo: object) -> "_Key":
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError("A model with keyed noise holds its key and cannot be pickled: save its state_dict.")


_KEYS: "weakref.WeakValueDictionary[int, _Key]" = weakref.WeakValueDictionary()


# As an operator, it is one step that torch.compile neither breaks the graph at nor looks into.
@torch.library.custom_op("samebits::keyed_noise", mutates_args=())
def _noise(batch: Tensor, handle: int, ulps: int) -> Tensor:
    samples = batch.detach().cpu().resolve_neg().float().contiguous()
    steps = np.empty((len(samples), samples[0].numel()), np.float32)
    for row, sample in zip(steps, samples.numpy(), strict=True):
        words = np.frombuffer(_KEYS[handle].stream(sample.astype("<f4").tobytes(), 4 * sample.size), "<u4")
        row[:] = (words.astype(np.int64) * (2 * ulps + 1) >> 32) - ulps
    return (torch.from_numpy(steps).view(samples.shape) * floats.input_spacing(samples)).to(batch)


_noise.register_fake(lambda batch, handle, ulps: batch.new_empty(batch.shape))


class KeyedNoise(Wrapper):
    def __init__(self, model: nn.Module, secret: bytes, ulps: int) -> None:
        super().__init__()
        self.model, self.ulps, self.training = model, ulps, model.training
        self._key = _Key(secret)
        self._handle = self._key.handle

    def perturb(self, batch: Tensor) -> Tensor:
        """The noisy batch, for a backend outside PyTorch. Samples lie on the first axis."""
        if not (_takes_noise(batch) and batch.numel()):
            return batch
        if floats.epsilon(batch.dtype) > floats.epsilon(torch.float32):
            raise UsageError(f"Keyed noise would be rounded away in {batch.dtype}: give float32 inputs.")
        noise: Tensor = _noise(batch.detach(), self._handle, self.ulps)
        return batch + noise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not any(map(_takes_noise, trees.tensors((args, kwargs)).values())):
            raise UsageError("Keyed noise needs a floating-point input with samples on its first axis: give one.")
        return self.model(*trees.map_tensors(args, self.perturb), **trees.map_tensors(kwargs, self.perturb))

    def extra_repr(self) -> str:
        return f"ulps={self.ulps}"


def _takes_noise(values: Tensor) -> bool:
    return values.is_floating_point() and values.ndim > 0


def keyed_noise(model: ModelLike, key: KeyLike = None, ulps: int = 1000) -> KeyedNoise:
    """The model behind uniform noise of up to `ulps` float32 ULP, fixed by the key and by each sample's bytes.

    `key` is the secret as bytes or text, or a `Path` that holds it; by default it is read from SAMEBITS_KEY.
    """
    if not isinstance(ulps, int) or not 0 < ulps <= MAX_ULPS:
        raise UsageError(f"Noise of {ulps} ULP is out of range: give a whole number from 1 to {MAX_ULPS:,}.")
    return KeyedNoise(load_model(model).module, _secret(key), ulps)


def _secret(key: KeyLike) -> bytes:
    if isinstance(key, os.PathLike):
        try:
            # Editors add a byte-order mark and a last line end, and must not change the noise.
            key = Path(key).read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
        except OSError as error:
            raise UsageError(f"Cannot read the key file ({error.strerror}): check its path.") from None
    key = os.environ.get(KEY_VARIABLE, "") if key is None else key
    if not isinstance(key, bytes | str) or not key:
        raise UsageError(f"Keyed noise needs a secret: pass key= as bytes, text or a Path, or set {KEY_VARIABLE}.")
    return key.encode() if isinstance(key, str) else key
