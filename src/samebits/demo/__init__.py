"""A small Fashion-MNIST classifier and test images that ship with the package. CREDITS.md names their source."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn

from samebits.inputs.sample import InputSpec
from samebits.models.model import Model

WEIGHTS = Path(__file__).with_name("classifier.safetensors")
IMAGES = Path(__file__).with_name("images.npz")
CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


def network() -> nn.Module:
    """The chimera paper's 784-128-10 network, untrained."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def classifier() -> Model:
    """The trained network. As a MODEL string, it is `samebits.demo:classifier`."""
    module = network()
    module.load_state_dict(load_file(WEIGHTS))
    return Model(module.eval(), "the Fashion-MNIST demo classifier", needs=InputSpec(1), classes=CLASSES)
