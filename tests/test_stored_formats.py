"""What a release wrote must open in every later one. Each format is spelt out by hand, or kept in stored/."""

from pathlib import Path

import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import save_file

import samebits as sb
from samebits.inputs.loading import open_source
from samebits.inputs.prompts import read_prompts
from samebits.inputs.sample import InputSpec
from samebits.studies.journal import Journal

STORED = Path(__file__).with_name("stored")


def test_a_saved_image_chimera(tmp_path):
    mark = PngImagePlugin.PngInfo()
    mark.add_text("samebits-chimera-axes", "3")
    Image.new("RGB", (3, 2), (1, 2, 3)).save(tmp_path / "00000-a-0123abcd.png", pnginfo=mark)
    (sample,) = open_source(tmp_path, InputSpec(3, lambda image: torch.zeros(1))).read()
    assert (sample.alone, sample.values["0"].shape, sample.values["0"][:, 0, 0].tolist()) == (
        True,
        (3, 2, 3),
        [1, 2, 3],
    )


def test_a_saved_text_chimera(tmp_path):
    line = '{"prompt": "Is it ok", "choices": null, "answer": null, "samebits_chimera": true}\n'
    (tmp_path / "00000-a-0123abcd.jsonl").write_text(line)
    assert [(each.text, each.alone) for each in read_prompts(tmp_path, None)] == [("Is it ok", True)]


def test_a_study_folder_of_format_1(tmp_path):
    (tmp_path / "study.json").write_text('{"format": 1, "seed": 0}')
    (tmp_path / "fashion-mkl-lattice").mkdir()
    save_file(
        {"000000": torch.ones(1)}, tmp_path / "fashion-mkl-lattice/000000.safetensors", {"figures": '{"count": 1}'}
    )
    assert Journal(tmp_path, {"seed": 0}).figures("fashion mkl lattice") == [{"count": 1}]


def stored_model():
    model = torch.nn.Linear(256, 3, bias=False)
    model.weight.data = (torch.arange(768.0) ** 2 % 1009 - 504).view(3, 256) / 1024
    return model


def test_a_recording_of_format_1():
    """It was made under torch 2.13, on eager, with four samples and their probes."""
    on = f"recorded:file={STORED / 'format-1.run'}"
    result = sb.compare(stored_model(), None, [on, "eager"])
    assert (result.ok, result.samples, result.probes.total) == (True, 4, 4)
    named = [(each.first, each.second) for each in result.pairs[0].changes if each.what == "torch"]
    assert named == [("2.13.0+cpu", torch.__version__)] * (torch.__version__ != "2.13.0+cpu")


def test_a_recording_of_prompts_of_format_1():
    result = sb.compare(None, None, [f"recorded:file={STORED / 'format-1-prompts.run'}"] * 2)
    assert (result.verdict, result.samples, result.pairs[0].tokens.decoded) == ("identical", 2, 1)


def test_a_guard_calibration_of_format_1(tmp_path):
    (tmp_path / "guard.json").write_text(
        '{"samebits_guard": 1, "distance": 1e-06, "scale": 4.0, "samples": 8, "backends": ["eager"], '
        '"answer": "topk:2", "weights": "4ec4ec58d0ee5e937d3fdcaa44ff4a89c2b1d2503c90d954f13f0330f47828bc"}'
    )
    guard = sb.guard(stored_model(), calibration=tmp_path / "guard.json")
    guard(torch.zeros(1, 256))
    assert (guard.calibration.answer, guard.counts.stepped_in) == ("topk:2", 1)
