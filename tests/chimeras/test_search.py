import numpy as np
import pytest
import torch
from helpers import MISSING
from torch import nn

import samebits as sb
from samebits.chimeras.plan import METHODS

ON = ["mkl", "openblas"]
pytestmark = pytest.mark.skipif(bool(MISSING["mkl"]), reason="needs MKL")


def answers(model, batch, on=ON):
    return {backend: int(sb.run(model, batch, backend).argmax()) for backend in on}


@pytest.mark.parametrize("target", ["nearest", "random"])
def test_chimeras_are_valid_images_that_split_the_backends(classifier, images, target):
    found = sb.search(classifier, images[:32], ON, target=target)
    assert [each.index for each in found.chimeras] == list(range(32))
    for each in found.chimeras:
        assert (each.input.dtype, each.input.shape) == (torch.uint8, (1, 28, 28))
        assert answers(classifier, each.input[None] / 255) == each.answers
        assert len(set(each.answers.values())) == 2


def test_a_seed_fixes_the_result(classifier, images):
    first, again, other = (sb.search(classifier, images[:3], ON, target="random", seed=seed) for seed in (1, 1, 2))
    assert first.to_dict()["chimeras"] == again.to_dict()["chimeras"] != other.to_dict()["chimeras"]


@pytest.mark.parametrize("on", [["eager", "onnxruntime"], ["eager:dtype=bf16", "eager"], ["eager", "eager:batch=16"]])
def test_other_backends_need_only_run_forward(classifier, images, on):
    found = sb.search(classifier, images[:4], on, preprocess=lambda pixels: pixels * 0.9 + 0.01)
    assert len(found.chimeras) == 4


@pytest.mark.skipif(bool(MISSING["eigen"]), reason="needs Eigen")
def test_three_backends_give_three_answers(classifier, images):
    on = [*ON, "eigen"]
    found = sb.search(classifier, images[:3], on)
    assert [len(set(answers(classifier, each.input[None] / 255, on).values())) for each in found.chimeras] == [3] * 3


def test_saved_chimeras_split_again(classifier, images, tmp_path):
    sb.save_chimeras(sb.search(classifier, images[:20], ON).chimeras, tmp_path)
    assert sb.compare(classifier, tmp_path, ON).flips == list(range(20))


def test_no_method_can_claim_a_false_chimera(classifier, images):
    def liar(hunt):
        yield hunt.space.start
        yield hunt.space.start + 0.5
        yield hunt.space.high + 1

    assert not sb.search(classifier, images[:2], ON, method=liar).chimeras


def test_backends_with_the_same_bits_have_none(classifier, images):
    found = sb.search(classifier, images[:2], ["eager", "eager"])
    assert (found.chimeras, found.differed, found.verdict) == ([], False, None)


def test_a_search_that_did_not_run_is_inconclusive(classifier, images):
    assert sb.search(classifier, images[:2], ["eager", "cudagraphs"]).verdict == "inconclusive"
    assert sb.search(lambda x: classifier(x).detach(), images[:2], ON).verdict == "inconclusive"
    for model in (nn.Sequential(nn.Dropout(), classifier), lambda x: classifier(x) + 9 * torch.randn(10)):
        found = sb.search(model, images[:8], ON)
        assert (found.verdict, found.chimeras) == ("inconclusive", [])


def test_the_change_stays_within_its_bound(classifier, images):
    found = sb.search(classifier, images[:16], ON, domain=sb.Domain(max_change=4), passes=300)
    assert 0 < len(found.chimeras) < 16
    assert all((each.input.int() - images[each.index]).abs().max() <= 4 for each in found.chimeras)


@pytest.mark.parametrize(
    ("convert", "feed"),
    [(lambda x: (x.int() * 257).to(torch.uint16), lambda x: x.float() / 65535), (lambda x: x / 255, lambda x: x)],
)
def test_16_bit_images_and_plain_floats(classifier, images, convert, feed):
    found = sb.search(classifier, samples := convert(images[:4]), ON)
    assert [each.input.dtype for each in found.chimeras] == [samples.dtype] * 4
    assert all(answers(classifier, feed(each.input[None])) == each.answers for each in found.chimeras)


def test_tabular_features_stay_on_their_grids():
    model = nn.Sequential(nn.Linear(12, 256), nn.Tanh(), nn.Linear(256, 3))
    step = torch.tensor([0.0, 1.0, 0.5] + [1 / 1024] * 9)
    rows = torch.randint(-2, 3, (6, 12)).float()
    found = sb.search(model, rows, ON, domain=sb.Domain(step, low=-4, high=4))
    assert len(found.chimeras) >= 5
    for each in found.chimeras:
        assert each.input[0] == rows[each.index, 0]
        assert not (each.input[1:] % step[1:]).any()
        assert each.input.abs().max() <= 4
        assert answers(model, each.input[None]) == each.answers


def test_a_threshold_on_one_score(classifier, images):
    found = sb.search(lambda x: classifier(x)[:, :1], images[:3], ON, answer="threshold:0.5")
    assert [set(each.answers.values()) for each in found.chimeras] == [{0, 1}] * 3


@pytest.mark.parametrize("method", [name for name in METHODS if name != "lattice"])
def test_each_of_the_papers_methods_hits_a_wide_gap(classifier, images, method):
    shifted = sb.Backend.from_callable(lambda x: classifier(x) + torch.arange(10) * 0.2)
    short = {"tug-of-war": True, "tug-of-war-unquantised": False}
    chosen = sb.TugOfWar(warm_up=100, joint=100, quantised=short[method]) if method in short else method
    assert sb.search(classifier, images[:6], ["eager", shifted], method=chosen).chimeras


def test_pockets_fade_with_distance(classifier, images):
    found = sb.pockets(classifier, sb.search(classifier, images[:8], ON).chimeras, ON, points=16)
    assert found.conflicts[1].share > 0.2
    assert found.conflicts[100_000].share < 0.02
    assert 100 <= found.noise_ulps <= 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "luck"}, "no search method"),
        ({"target": "far"}, "no target"),
        ({"domain": sb.Domain(step=[1, 2, 3])}, "do not fit"),
        ({"answer": "topk:2"}, "argmax or threshold"),
        ({"labels": np.arange(5)}, "5 labels"),
    ],
)
def test_bad_settings_say_how_to_fix_them(classifier, images, options, message):
    with pytest.raises(sb.UsageError, match=message):
        sb.search(classifier, images[:2], ON, **options)
