"""Train a small image classifier."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits import progress

Perturb = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""From the model, a batch in [0, 1] and its labels to the batch to train on."""


def train(
    module: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float = 2e-3, perturb: Perturb | None = None
) -> nn.Module:
    """One-cycle AdamW on uint8 images, in place, with the global generator. Returns the module in eval mode."""
    steps = epochs * -(-len(images) // 128)
    optimiser = torch.optim.AdamW(module.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    with torch.enable_grad(), progress.task("Training", steps) as advance:
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).split(128):
                batch = images[rows].float() / 255
                if perturb is not None:
                    batch = perturb(module.eval(), batch, labels[rows])
                optimiser.zero_grad()
                functional.cross_entropy(module.train()(batch), labels[rows]).backward()
                optimiser.step()
                schedule.step()
                advance(1)
    return module.eval()
