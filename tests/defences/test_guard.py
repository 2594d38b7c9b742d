import copy
import json

import pytest
import torch
from torch import nn

import samebits as sb

ON = ["eager", "openblas"]


@pytest.fixture(scope="module")
def chimeras(classifier, images):
    found = sb.search(classifier, images[:24], ON).chimeras
    assert len(found) >= 20
    return [each.input[None] / 255 for each in found]


@pytest.fixture(scope="module")
def calibration(classifier, images):
    return sb.guard(classifier, images[-32:], ON).calibration


@pytest.fixture
def guard(classifier, calibration):
    return lambda **options: sb.guard(classifier, calibration=calibration, **{"spot_check": 0} | options)


@pytest.mark.parametrize("backend", ON)
def test_a_chimera_gets_the_exact_answer_on_every_backend(guard, classifier, chimeras, backend):
    guarded, exact = guard(serve=backend), sb.exact(classifier)
    assert all(torch.equal(guarded(each), exact(each)) for each in chimeras)
    assert guarded.counts.stepped_in == guarded.counts.served == len(chimeras)


def test_only_the_close_samples_of_a_batch_are_recomputed(guard, classifier, images, chimeras):
    guarded, batch = guard(), torch.cat([images[:7] / 255, chimeras[0]])
    found = guarded(batch)
    assert torch.equal(found[:7], classifier(batch)[:7]) and torch.equal(found[7:], sb.exact(classifier)(batch[7:]))
    assert (guarded.counts.served, guarded.counts.stepped_in) == (8, 1)


@pytest.mark.parametrize("backend", ["openblas", "inductor"])
def test_a_backend_can_run_the_whole_guard(guard, chimeras, backend):
    assert sb.compare(guard(), chimeras, ["eager", backend]).verdict == "identical"


def test_a_search_that_queries_the_guard_finds_nothing(guard, images):
    found = sb.search(guard(), images[:3], ON, passes=300)
    assert (found.verdict, found.searched, found.chimeras, found.differed) == (None, 3, [], True)


def test_it_can_abstain_or_raise(guard, images, chimeras):
    batch = torch.cat([images[:2] / 255, chimeras[0]])
    assert guard(fallback="abstain")(batch).isnan().all(1).tolist() == [False, False, True]
    with pytest.raises(sb.TooClose, match=r"samples \[2\]"):
        guard(fallback="raise")(batch)


def test_a_backend_that_drifts_is_caught_and_no_longer_trusted(classifier, images, caplog):
    drift = [0.0]
    served = sb.Backend.from_callable(lambda x: classifier(x) + drift[0] * torch.arange(10), "drifting")
    guarded, x = sb.guard(classifier, images[:16], ["eager"], serve=served, spot_check=1), images[:8] / 255
    guarded(x)
    assert (guarded.counts.spot_checked, guarded.counts.breaches, guarded.counts.stepped_in) == (8, 0, 0)
    drift[0] = 50.0
    assert torch.equal(guarded(x), sb.exact(classifier)(x)) and guarded.counts.breaches == 8
    assert "left its calibrated distance" in caplog.text


def test_a_backend_that_names_its_outputs_otherwise_is_guarded_too(classifier, images, chimeras):
    served = sb.Backend.from_callable(lambda x: {"scores": classifier(x)})
    guarded = sb.guard(classifier, images[:16], ["eager"], serve=served)
    assert all(torch.equal(guarded(each)["scores"], sb.exact(classifier)(each)) for each in chimeras)


def test_an_infinite_input_is_no_breach():
    guarded = sb.guard(nn.Linear(4, 3), torch.randn(8, 4), ON)
    assert guarded(torch.tensor([[torch.inf, 0, 0, 0]])).isnan().all() and not guarded.counts.breaches


def test_exact_scores_are_not_rounded_into_a_tie_for_a_half_precision_backend(classifier, images, chimeras):
    guarded = sb.guard(classifier, images[:16], ["eager"], serve="eager:dtype=bf16")
    assert all(torch.equal(guarded(each), sb.exact(classifier)(each)) for each in chimeras)


def test_a_threshold_and_a_model_that_changes_its_input():
    model, x = nn.Sequential(nn.Hardswish(inplace=True), nn.Linear(4, 1)).eval(), torch.randn(5, 4)
    truth = sb.exact(model)(x.clone())
    guarded = sb.guard(model, x, ON, answer=f"threshold:{float(truth[3])}")
    assert guarded(x.clone())[3] == truth[3] and guarded.counts.stepped_in == 1


def test_a_calibration_is_saved_for_these_weights_and_backends_only(guard, classifier, calibration, tmp_path):
    guard().save(file := tmp_path / "guard.json")
    assert sb.guard(classifier, calibration=file).calibration == calibration
    other = copy.deepcopy(classifier)
    next(other.parameters()).data[0, 0] += 1
    with pytest.raises(sb.UsageError, match="other weights"):
        sb.guard(other, calibration=file)
    with pytest.raises(sb.UsageError, match="does not cover inductor"):
        sb.guard(classifier, calibration=file, serve="inductor")
    stored = json.loads(file.read_text())
    for damaged in ("", "[]", "{}", *(json.dumps(stored | {"distance": each}) for each in (0, -1, "1", float("nan")))):
        file.write_text(damaged)
        with pytest.raises(sb.UsageError, match="Cannot read the calibration"):
            sb.guard(classifier, calibration=file)


def test_a_backend_that_did_not_run_or_is_at_fault_calibrates_nothing(mlp, x):
    with pytest.raises(sb.CannotRun, match="received no call"):
        sb.guard(nn.ReLU(), x, ON)
    with pytest.raises(sb.CannotRun, match="at fault"):
        sb.guard(mlp, x, ["eager", sb.Backend.from_callable(lambda x: mlp(x) * torch.nan)])


def test_the_supervisor_gives_the_validated_answer_to_the_share_that_it_checks(classifier, chimeras):
    everything, nothing = (sb.supervisor(classifier, "eager", serve="openblas", share=share) for share in (1, 0))
    assert all(everything(x).argmax() == classifier(x).argmax() != nothing(x).argmax() for x in chimeras)
    assert (everything.counts.corrected, nothing.counts.checked) == (len(chimeras), 0)


def test_a_saved_calibration_guards_the_answer_and_the_backends_that_are_asked_for(guard, classifier, images):
    x = images[:4] / 255
    guarded = guard(answer=f"threshold:{float(sb.exact(classifier)(x)[2, 0])}", on=ON)
    guarded(x)
    assert guarded.counts.stepped_in == 1
    with pytest.raises(sb.UsageError, match="does not cover inductor"):
        guard(on=["eager", "inductor"])


@pytest.mark.parametrize(("answer", "bad"), [("argmax", torch.inf), ("topk:2", torch.nan)])
def test_a_score_that_overflowed_is_no_wide_margin(mlp, x, answer, bad):
    served = sb.Backend.from_callable(lambda x: mlp(x) + torch.tensor(shifts[-1:] + [0.0] * 4))
    shifts = [0.0]
    guarded = sb.guard(mlp, x, ["eager"], serve=served, answer=answer, spot_check=0)
    shifts.append(bad)
    assert torch.equal(guarded(x), sb.exact(mlp)(x))


def test_scores_that_are_all_nan_calibrate_nothing(mlp, x):
    with pytest.raises(sb.UsageError, match="calibrate on real inputs"):
        sb.guard(mlp, x * torch.nan, ON)
