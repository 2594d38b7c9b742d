import numpy as np
import pytest
import soundfile
import torch

import samebits as sb
from samebits.inputs.loading import open_source
from samebits.inputs.prompts import are_prompts
from samebits.inputs.sample import InputSpec, Listening

RATE = 16000
NEEDS = InputSpec(sound=Listening(RATE, 1, torch.from_numpy))
TIME = np.arange(int(7.5 * RATE)) / RATE
# The noise gives the first frames a higher bit rate than the rest.
SOUND = 0.4 * np.sin(2 * np.pi * 440 * TIME) + np.random.default_rng(0).uniform(-0.2, 0.2, len(TIME)) * (TIME < 2)
FORMATS = ["wav", "flac", "ogg", "opus", "mp3", "aiff", "w64", "caf", "au"]
ID3 = b"ID3\3\0\0\0\1\0\0" + bytes(2**14)


def write(file, sound=SOUND, rate=RATE, **options):
    soundfile.write(
        file, sound, rate, **options | ({"format": "OGG", "subtype": "OPUS"} if "opus" in file.name else {})
    )
    return file.read_bytes()


def heard(path):
    source = open_source(path, NEEDS)
    windows = [each.values["0"] for each in source.read()]
    assert len(windows) == source.count
    return torch.cat(windows).numpy()


def without_first_frame(mp3):
    return mp3[mp3.index(mp3[:2], 100) :]


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_windows_add_up_to_the_whole_sound_and_a_cut_file_is_refused(tmp_path, suffix):
    content = write(file := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(heard(file), soundfile.read(file)[0], atol=1e-6)
    file.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(sb.UsageError, match=f"Cannot read the sound .*a.{suffix}"):
        heard(file)


def test_tags_around_an_mp3_change_nothing_and_hide_no_cut(tmp_path):
    content, clean = write(file := tmp_path / "a.mp3"), heard(file)
    file.write_bytes(ID3 + content + b"APETAGEX" + b"cover" * 2000 + b"TAG" + bytes(125))
    assert np.array_equal(heard(file), clean)
    file.write_bytes(ID3 + content[:-4000])
    with pytest.raises(sb.UsageError, match="cut short"):
        heard(file)


def test_an_mp3_that_states_no_length_is_heard_whole_or_refused(tmp_path):
    file = tmp_path / "a.mp3"
    file.write_bytes(ID3 + without_first_frame(write(file, bitrate_mode="CONSTANT", compression_level=0.5)))
    assert 0 <= sum(len(each.values["0"]) for each in open_source(file, NEEDS).read()) - len(SOUND) < 3000
    file.write_bytes(without_first_frame(write(file)))
    with pytest.raises(sb.UsageError, match="longer than its header says"):
        heard(file)


@pytest.mark.parametrize(("suffix", "message"), [("mp3", "longer than its header"), ("ogg", "several streams")])
def test_joined_files_do_not_pass_for_their_first_part(tmp_path, suffix, message):
    file = tmp_path / f"a.{suffix}"
    file.write_bytes(write(file) + write(file))
    with pytest.raises(sb.UsageError, match=message):
        heard(file)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path, size):
    content, clean = bytearray(write(file := tmp_path / "a.wav")), heard(file)
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    file.write_bytes(content)
    assert np.array_equal(heard(file), clean)


@pytest.mark.parametrize(
    ("sound", "rate", "message"),
    [
        (np.append(SOUND, np.nan), RATE, "holds NaN"),
        (SOUND, 16, "16 Hz"),
        (SOUND[:0], RATE, "empty"),
        (np.zeros((9, 17)), RATE, "16 channels"),
    ],
)
def test_what_is_no_sound_names_the_cause(tmp_path, sound, rate, message):
    write(tmp_path / "a.wav", sound, rate, subtype="FLOAT")
    with pytest.raises(sb.UsageError, match=message):
        heard(tmp_path)


def test_a_mixed_folder_gives_its_sounds_and_saved_chimeras(tmp_path):
    write(tmp_path / "a.wav", SOUND[:99])
    np.save(tmp_path / "00000-a-0123abcd.npy", np.ones((1, 4)))
    for stray in ("cover.png", "cover.heic", "2024-transcripts.jsonl"):
        (tmp_path / stray).touch()
    found = [(each.name, each.alone) for each in open_source(tmp_path, NEEDS).read()]
    assert found == [("00000-a-0123abcd.npy", True), ("a.wav", False)] and not are_prompts(tmp_path, None)
    (tmp_path / "memo.m4a").touch()
    for path in (tmp_path, tmp_path / "memo.m4a"):
        with pytest.raises(sb.UsageError, match="to WAV or FLAC"):
            heard(path)
