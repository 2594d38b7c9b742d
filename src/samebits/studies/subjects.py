"""The chimera paper's three models, each with its test samples."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from samebits import ambient, demo
from samebits.defences.adversarial import adversarial_training
from samebits.errors import UsageError, brief
from samebits.files import write_atomically
from samebits.inputs import idx
from samebits.inputs.loading import open_source
from samebits.inputs.sample import InputSpec
from samebits.models.loading import load_model
from samebits.models.model import Model
from samebits.models.training import train
from samebits.studies.journal import locked

EFFICIENTNET = "timm:tf_efficientnetv2_s.in21k_ft_in1k@224"
Labelled = tuple[Tensor, Tensor | None]


def cifar_network() -> nn.Module:
    """The paper's table A1."""

    def convolution(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()]

    blocks = [[*convolution(channels), *convolution(128), nn.MaxPool2d(3)] for channels in (3, 128, 128)]
    dense = [[nn.Linear(width, 512), nn.ReLU(), nn.Dropout()] for width in (128, 512)]
    return nn.Sequential(*chain(*blocks), nn.Flatten(), *chain(*dense), nn.Linear(512, 10))


@dataclass(frozen=True)
class Data:
    """Where the data sets are. A model whose data is not named is left out."""

    fashion: Path | None = None
    """The IDX files. None takes the few test images that ship with the demo."""
    cifar: Path | None = None
    """A folder with train.parquet and test.parquet."""
    imagenet: Path | None = None
    fashion_weights: Path | None = None
    cifar_weights: Path | None = None


class Subjects:
    def __init__(self, data: Data, folder: Path, seed: int, quick: bool) -> None:
        self._data, self._folder, self._seed, self._quick = data, folder, seed, quick
        self.model, self.samples = functools.cache(self._model), functools.cache(self._samples)

    @property
    def names(self) -> list[str]:
        return ["fashion", *(name for name in ("cifar", "imagenet") if getattr(self._data, name))]

    def _samples(self, name: str, training: bool = False) -> Labelled:
        """In a random order that the seed fixes, so that the first few are a fair sample."""
        if name == "fashion" and self._data.fashion:
            images, labels = idx.fashion_mnist(self._data.fashion, training)
        else:
            file = "train.parquet" if training else "test.parquet"
            paths = {"fashion": demo.IMAGES, "cifar": (self._data.cifar or Path()) / file}
            needs = self.model(name).needs if name == "imagenet" else InputSpec()
            read = list(open_source(paths.get(name) or self._data.imagenet or Path(), needs).read())
            images = torch.stack([each.values["0"] for each in read])
            labels = torch.tensor([-1 if each.label is None else int(each.label) for each in read])
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(self._seed))
        return images[order], labels[order] if (labels >= 0).all() else None

    def _training_set(self, name: str, most: int | None = None) -> tuple[Tensor, Tensor]:
        images, labels = self.samples(name, True)
        if labels is None:
            raise UsageError(f"The {name} training images have no labels: give labelled ones.")
        return images[: 256 if self._quick else most], labels[: 256 if self._quick else most]

    def _model(self, name: str, robust: bool = False) -> Model:
        if name == "imagenet":
            return load_model(EFFICIENTNET)
        build, given = {
            "fashion": (demo.network, self._data.fashion_weights or (None if self._data.fashion else demo.WEIGHTS)),
            "cifar": (cifar_network, self._data.cifar_weights),
        }[name]
        if robust:
            weights = self._made(f"{name}-robust", lambda: self._robust(name))
        else:
            weights = given or self._made(name, lambda: train(build(), *self._training_set(name), epochs=5))
        module = build()
        try:
            module.load_state_dict(load_file(weights))
        except Exception as error:
            raise UsageError(
                f"Cannot load {weights} ({brief(error)}): give the {name} network's safetensors."
            ) from None
        return replace(load_model(module.eval()), name=name)

    def _robust(self, name: str) -> nn.Module:
        module = self.model(name).module
        if name == "fashion":
            return adversarial_training(module, *self._training_set(name), radius=0.1, epochs=2, rate=2e-3)
        return adversarial_training(module, *self._training_set(name, 2048), steps=3, rate=3e-4)

    def _made(self, name: str, make: Callable[[], nn.Module]) -> Path:
        """Weights that are trained once and kept with the study."""
        file = self._folder / f"{name}.safetensors"
        with locked(file, wait=True):
            if not file.exists():
                with ambient.seeded(self._seed):
                    write_atomically(file, save(make().state_dict()))
        return file
