import os
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import needs
from torch import nn

import samebits as sb


@pytest.fixture
def net():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout()]
    net = nn.Sequential(*layers, nn.Linear(288, 7))
    net(torch.randn(4, 3, 12, 12))
    return net


@pytest.mark.parametrize(
    "backend",
    ["eager:batch=1", "eager:batch=3,threads=2", "eager:isa=default", "openblas", "inductor", needs("onnxruntime")],
)
def test_every_backend_gives_the_same_bits(net, backend):
    x = torch.randn(8, 3, 12, 12) * torch.randn(8, 1, 1, 1).mul(3).exp()
    assert sb.compare(sb.exact(net), x, ["eager:threads=1", backend]).verdict == "identical"


def test_the_callers_model_stays_as_it_was_and_lends_its_weights(net):
    exact = sb.exact(net)
    exact(torch.randn(2, 3, 12, 12))
    assert net.training and net[0].weight.requires_grad and net[1].num_batches_tracked == 1
    assert exact.model[0].weight.data_ptr() == net[0].weight.data_ptr()


def test_a_neighbour_with_nan_changes_nothing(net):
    exact, x = sb.exact(net), torch.randn(3, 3, 12, 12)
    alone = exact(x[:1])
    x[1, 0, 0, 0], x[2] = torch.nan, 0
    together = pickle.loads(pickle.dumps(exact))(x)
    assert torch.equal(together[:1], alone) and together[1].isnan().all() and together[2].isfinite().all()


def test_an_encoder_layer_ignores_its_padding():
    exact, x = sb.exact(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)), torch.randn(1, 9, 16)
    x[:, 5:] *= 1000
    assert torch.equal(exact(x, src_key_padding_mask=torch.arange(9)[None] >= 5)[:, :5], exact(x[:, :5]))


def test_the_search_reaches_the_boundary_and_finds_nothing(classifier, images):
    on = ["eager", "openblas"]
    assert len(sb.search(classifier, images[:2], on, passes=200).chimeras) == 2
    found = sb.search(sb.exact(classifier), images[:2], on, passes=200)
    assert (found.verdict, found.searched, found.chimeras, found.differed) == (None, 2, [], False)


def test_a_comparison_still_judges_it_against_float64(mlp, x):
    result = sb.compare(sb.exact(mlp), x, ["eager", "eager:batch=1"])
    assert 0 < max(result.sides[0].errors.values()) < 1e-6


def test_the_thread_count_stays_the_callers():
    code = "import torch, samebits as sb; sb.exact(torch.exp)(torch.ones(2**18)); print(torch.get_num_threads())"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert int(found) == 1


def test_bad_arguments_are_named(mlp):
    with pytest.raises(sb.UsageError, match="no kernel 'int4'"):
        sb.exact(mlp, "int4")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        sb.exact(mlp)(torch.randn(2, 63))
