import logging
import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import settings
from torch import nn

from samebits import demo
from samebits.cli.main import main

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


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Run the command line in an empty folder. Returns the exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    # The command's handler would go on writing to this test's stream.
    monkeypatch.setattr(logging.getLogger("samebits"), "handlers", [])

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["samebits", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return run
