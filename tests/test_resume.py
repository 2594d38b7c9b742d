import signal
import subprocess
import sys

import pytest
import torch

import samebits as sb
from samebits import demo


class Counting:
    """A served model that can be interrupted."""

    def __init__(self, model, stop=None, scale=3):
        self.model, self.stop, self.scale, self.calls = model, stop, scale, 0
        self.on = ["eager", sb.Backend.from_callable(self.forward, "served")]

    def forward(self, x):
        self.calls += 1
        if self.calls == self.stop:
            raise KeyboardInterrupt
        return self.model(x * self.scale / self.scale) / self.scale * self.scale


def found(search):
    return [(each.index, each.input.tolist(), each.original.tolist(), each.answers) for each in search.chimeras]


def test_an_interrupted_comparison_goes_on_where_it_stopped(mlp, tmp_path):
    batches, whole, rest, other = list(torch.randn(10, 4, 64)), Counting(mlp), Counting(mlp), Counting(mlp, scale=7)
    expected = sb.compare(mlp, batches, whole.on).pairs[0]
    with pytest.raises(KeyboardInterrupt):
        sb.compare(mlp, batches, Counting(mlp, stop=9).on, resume=tmp_path)
    damaged = next(tmp_path.glob("*/*.piece")).name
    for file in tmp_path.glob(f"*/{damaged}"):
        file.write_bytes(file.read_bytes()[:-30])
    other.stop = 11
    with pytest.raises(KeyboardInterrupt):  # It gives other bits, so it has to do all its own work.
        sb.compare(mlp, batches, other.on, resume=tmp_path)
    pair = sb.compare(mlp, batches, rest.on, resume=tmp_path).pairs[0]
    assert (pair.distances, pair.second.errors) == (expected.distances, expected.second.errors)
    assert rest.calls == whole.calls - 5


def test_an_interrupted_search_goes_on_where_it_stopped(classifier, images, tmp_path):
    whole, rest = Counting(classifier), Counting(classifier)
    expected = sb.search(classifier, images[:8], whole.on)
    with pytest.raises(KeyboardInterrupt):
        sb.search(classifier, images[:8], Counting(classifier, whole.calls - 1).on, resume=tmp_path)
    assert found(sb.search(classifier, images[:8], rest.on, resume=tmp_path, target="random")) != found(expected)
    rest.calls = 0
    assert found(sb.search(classifier, images[:8], rest.on, resume=tmp_path)) == found(expected) != []
    assert (rest.calls < whole.calls / 2, list(tmp_path.iterdir())) == (True, [])


def test_a_killed_search_keeps_its_finished_samples(classifier, images, tmp_path):
    script = f"""
import os, pathlib, samebits as sb
from samebits import demo
def preprocess(pixels):
    if len(list(pathlib.Path({str(tmp_path)!r}).glob("*/*.piece"))) == 3:
        os.kill(os.getpid(), 9)
    return pixels
sb.search(demo.classifier().module, demo.IMAGES, ["eager", "openblas"], preprocess=preprocess, resume={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    seen = []
    resumed = sb.search(
        classifier,
        demo.IMAGES,
        ["eager", "openblas"],
        limit=3,
        preprocess=lambda x: seen.append(x) or x,
        resume=tmp_path,
    )
    assert (found(resumed), len(seen)) == (found(sb.search(classifier, images[:3], ["eager", "openblas"])), 1)
