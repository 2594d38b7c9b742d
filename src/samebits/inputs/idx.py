"""Fashion-MNIST in its authors' IDX files, as Debian's dataset-fashion-mnist installs them."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(folder: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Images as uint8 (samples, 1, 28, 28), and labels."""

    def read(name: str, header: int) -> Tensor:
        file = folder / f"{'train' if train else 't10k'}-{name}-ubyte.gz"
        if not file.is_file():
            raise UsageError(f"{file} does not exist: run apt-get install dataset-fashion-mnist, or name its folder.")
        return torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()
