import hashlib
import pickle
import struct

import pytest
import torch
from torch import nn

import samebits as sb
from samebits import floats

KEY = b"correct horse battery staple"
ON = ["eager", "openblas"]


def noisy(batch, key=KEY, ulps=1000):
    return sb.keyed_noise(nn.Identity(), key, ulps)(batch)


def test_the_noise_is_the_documented_function_of_key_and_sample():
    sample, spacing = [0.75, 0.0, 0.5], [2.0**-24, 2.0**-32, 2.0**-24]
    message = b"samebits keyed noise 1\0" + len(KEY).to_bytes(8, "little") + KEY + struct.pack("<3f", *sample)
    steps = [(word * 2001 >> 32) - 1000 for word in struct.unpack("<3I", hashlib.shake_256(message).digest(12))]
    expected = [value + step * ulp for value, step, ulp in zip(sample, steps, spacing, strict=True)]
    assert torch.equal(noisy(torch.tensor([sample])), torch.tensor([expected]))


def test_a_samples_noise_depends_on_its_bytes_and_the_key_alone(x):
    assert torch.equal(noisy(x)[3:4], noisy(x[3:4]))
    assert torch.equal(noisy(x), noisy(x.T.contiguous().T))
    assert (noisy(x) != noisy(x, b"another")).float().mean() > 0.99
    steps = (noisy(x) - x) / floats.input_spacing(x)
    assert 900 < steps.abs().max() <= 1001


def test_black_pixels_move():
    assert noisy(torch.zeros(1, 100)).count_nonzero() > 95


def test_the_key_comes_from_a_file_or_the_environment(tmp_path, monkeypatch, x):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + KEY + b"\r\n")
    monkeypatch.setenv("SAMEBITS_KEY", KEY.decode())
    assert torch.equal(noisy(x, tmp_path / "key"), noisy(x))
    assert torch.equal(noisy(x, None), noisy(x))
    monkeypatch.delenv("SAMEBITS_KEY")
    with pytest.raises(sb.UsageError, match="needs a secret"):
        noisy(x, None)


def test_the_key_is_in_no_report_state_or_pickle(mlp, x):
    model = sb.keyed_noise(mlp, KEY)
    result = sb.compare(model, x, ["eager", "openblas", "inductor"])
    assert result.ok, str(result)
    assert "horse" not in repr([model, vars(model), model.state_dict(), result.to_dict()])
    with pytest.raises(sb.UsageError, match="cannot be pickled"):
        pickle.dumps(model)


@pytest.mark.parametrize("batch", [torch.ones(2, 2).long(), torch.ones(2, 2).bfloat16()])
def test_inputs_that_noise_cannot_move_are_refused(batch):
    with pytest.raises(sb.UsageError, match="Keyed noise"):
        noisy(batch)


def test_it_removes_chimeras_and_keeps_ordinary_answers(classifier, images):
    chimeras = [each.input[None] / 255 for each in sb.search(classifier, images[:64], ON).chimeras]
    defended = sb.keyed_noise(classifier, KEY, 10_000)
    assert len(sb.compare(classifier, chimeras, ON).flips) == 64
    assert len(sb.compare(defended, chimeras, ON).flips) <= 1
    assert torch.equal(defended(images / 255).argmax(1), classifier(images / 255).argmax(1))
