import os

import numpy as np
import pytest
import torch
from hypothesis import settings
from torch import nn

from samebits import demo

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 5)).eval()


@pytest.fixture
def x():
    return torch.randn(8, 64)


@pytest.fixture(scope="session")
def classifier():
    return demo.classifier().module


@pytest.fixture(scope="session")
def images():
    return torch.from_numpy(np.load(demo.IMAGES)["images"])
