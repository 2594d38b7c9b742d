"""The version 1 hashes and the calibration here were made by the first release."""

from pathlib import Path

import pytest
import seeded_models
import torch

import samebits as sb

HASHES = {
    ("classifier", 1): "c33fc0744099491c7e1455faeb8986adaefeeb3bafba2b3d4071f18329e597fd",
    ("timestamp", 1): "97728f20cd33030dba3ca0426630740717ecd7663d541c7404b6512987ebcaf5",
    ("convolutions", 1): "02c9a094c17b664f40ff9130e3ed01fe45d70d0209adea672dd04656b76f0699",
    ("encoder", 1): "59192c3713c85633e068a687bf17944b21246b0bc8d551e8f54c402260fe2fed",
    ("timestamp", 2): "b16f382daf900cd8f0a75355d477007031cb36facfb33b7a767f73a7883e4821",
    ("encoder", 2): "59192c3713c85633e068a687bf17944b21246b0bc8d551e8f54c402260fe2fed",
}


@pytest.mark.parametrize("kernel", ["int16", "float64"])
@pytest.mark.parametrize(("name", "version"), HASHES)
def test_each_version_keeps_its_bits(name, version, kernel):
    model, x = seeded_models.cases()[name]
    assert sb.output_hash(sb.exact(model, kernel, version=version)(x)) == HASHES[name, version]


def test_the_default_is_version_2_and_an_unknown_one_is_refused(mlp):
    assert sb.exact(mlp).version == 2
    with pytest.raises(sb.UsageError, match="no arithmetic of version 3"):
        sb.exact(mlp, version=3)


def test_an_old_calibration_holds_with_the_arithmetic_that_it_was_made_with(tmp_path):
    model, file = seeded_models.classifier(), Path(__file__).parents[1] / "stored/guard-format-1.json"
    sb.guard(model, calibration=file).save(tmp_path / "again.json")
    guarded = sb.guard(model, calibration=tmp_path / "again.json", serve="openblas", spot_check=1)
    x = seeded_models.numbers(64, 48)
    assert torch.equal(guarded(x).argmax(1), sb.exact(model, version=1)(x).argmax(1))
    assert (guarded.calibration.arithmetic, guarded.counts.spot_checked, guarded.counts.breaches) == (1, 64, 0)


def test_a_calibration_without_the_exact_model_cannot_fall_back_on_it(mlp, x):
    calibration = sb.guard(mlp, x, ["eager"], fallback="raise").calibration
    with pytest.raises(sb.UsageError, match="without the exact model"):
        sb.guard(mlp, calibration=calibration)
