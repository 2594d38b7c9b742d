"""PGD adversarial training (Madry et al., 2018), which the chimera paper's appendix A compares its defence with."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits import ambient
from samebits.errors import UsageError
from samebits.models.copying import private_copy
from samebits.models.training import train


def adversarial_training(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    radius: float = 8 / 255,
    steps: int = 7,
    epochs: int = 1,
    rate: float = 1e-3,
    seed: int = 0,
) -> nn.Module:
    """A copy of the classifier, trained on the worst inputs within `radius` (L∞, in [0, 1]) of the uint8 images.

    It moves the decision boundary and leaves the backends' gap as it is, so it does not remove chimeras.
    """
    if images.dtype != torch.uint8 or len(images) != len(labels) or not len(images) or min(steps, epochs) < 1:
        raise UsageError(
            "Adversarial training takes uint8 images, one label for each, and at least one step and epoch."
        )

    def attack(module: nn.Module, batch: Tensor, answers: Tensor) -> Tensor:
        low, high = (batch - radius).clamp(min=0), (batch + radius).clamp(max=1)
        worst = torch.lerp(low, high, torch.rand_like(batch))
        for _ in range(steps):
            (slope,) = torch.autograd.grad(functional.cross_entropy(module(worst.requires_grad_()), answers), worst)
            worst = (worst.detach() + 2.5 * radius / steps * slope.sign()).clamp(low, high)
        return worst

    with ambient.seeded(seed):
        return train(private_copy(model).requires_grad_(), images, labels, epochs, rate, attack)
