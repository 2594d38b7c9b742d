"""Models and inputs whose bits are the same on every processor, for what earlier releases stored."""

import torch
from torch import nn


def numbers(*shape, salt=0):
    """Integers over a power of two, since a random float's bits depend on the processor."""
    places = torch.arange(torch.Size(shape).numel()) + salt
    return ((places * places * 7919 % 1000003 - 500001) / 2**19).view(shape)


def filled(model):
    for salt, weight in enumerate(model.parameters()):
        weight.data = numbers(*weight.shape, salt=1000 * salt + 77) / 4
    return model.eval()


def classifier():
    return filled(nn.Sequential(nn.Linear(48, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 5)))


def cases():
    """For each name, a model and its input."""
    dated, rows = filled(nn.Linear(6, 9)), numbers(40, 6, salt=500)
    dated.weight.data[:, 0] /= 2**30
    rows[:, 0] *= 2**30
    convolutions = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 8, 3, groups=8))
    return {
        "classifier": (classifier(), numbers(40, 48)),
        "timestamp": (dated, rows),
        "convolutions": (filled(convolutions), numbers(2, 3, 9, 9)),
        "encoder": (filled(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)), numbers(2, 9, 16)),
    }
