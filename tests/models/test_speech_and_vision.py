import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import against, faults
from PIL import Image
from tiny_text import save_whisper

import samebits as sb
from samebits.inputs.loading import open_source
from samebits.tasks.transcription import Transcription

ON = ["eager", "openblas"]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return sb.load_model(save_whisper(tmp_path_factory.mktemp("whisper")))


def tone(rate, seconds=0.9, pitch=440):
    time = np.arange(int(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * pitch * time) * np.hanning(len(time))


@pytest.fixture
def clips(tmp_path):
    for pitch in (220, 440, 880):
        soundfile.write(tmp_path / f"{pitch}.wav", tone(16000, pitch=pitch), 16000)
    (tmp_path / "notes.txt").write_text("stray")
    return tmp_path


def samples(model, path):
    return list(open_source(path, model.needs).read())


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.WAV", 44100, 2), ("a.flac", 48000, 1), ("a.aiff", 8000, 1)])
def test_rate_channels_and_format_do_not_change_a_sound(whisper, clips, name, rate, channels):
    soundfile.write(clips / name, np.tile(tone(rate)[:, None], channels), rate)
    (clean,), (varied,) = samples(whisper, clips / "440.wav"), samples(whisper, clips / name)
    assert (clean.values["0"] - varied.values["0"]).abs().mean() < 0.01


def test_a_long_sound_is_heard_whole(whisper, tmp_path):
    soundfile.write(tmp_path / "long.wav", tone(22050, 2.5), 22050)
    assert [each.name for each in samples(whisper, tmp_path)] == [f"long.wav from {each} s" for each in range(3)]


@pytest.mark.parametrize(("name", "message"), [("cut.wav", "Cannot read the sound"), ("memo.m4a", "convert it")])
def test_a_sound_that_cannot_be_read_is_an_error(whisper, clips, name, message):
    (clips / name).write_bytes(b"RIFF")
    with pytest.raises(sb.UsageError, match=message):
        sb.compare(whisper, clips, ON)


def test_a_transcript_is_compared_beyond_its_first_token(whisper, clips):
    def served(**keywords):
        output = whisper.module(**keywords)
        output.logits[:, 9:] *= 1.5
        return output

    result = sb.compare(whisper, clips, ON)
    assert (result.ok, result.answer, result.pairs[0].tokens.decoded) == (True, "transcript", 3)
    assert faults(against(whisper, clips, served)) == [("served", "values")]


def test_a_transcript_is_decoded_through_the_kv_cache(whisper, clips):
    def forgetful(**keywords):
        keywords.pop(whisper.writer.cache_name, None)
        return whisper.module(**keywords)

    assert "only in token-by-token decoding" in str(against(whisper, clips, forgetful))


def test_the_transcript_is_the_models_own(whisper, clips):
    features = torch.stack([each.values["0"] for each in samples(whisper, clips)])
    call = Transcription().completed(whisper, sb.Call(features))
    assert torch.equal(call.on(whisper.module).argmax(2), call.args[1])
    assert sb.compare(whisper, call, ON).answer == "argmax"


def test_a_transcription_is_recorded_and_compared_with_and_without_the_model(whisper, clips, tmp_path_factory):
    files = [tmp_path_factory.mktemp("runs") / "sound.run" for _ in ON]
    for file, backend in zip(files, ON, strict=True):
        sb.record(whisper, clips, backend, file, decode=2)
    recorded = [f"recorded:file={file}" for file in files]
    assert sb.compare(whisper, clips, [recorded[0], "eager"]).verdict == "identical"
    result = sb.compare(None, None, recorded)
    assert (result.ok, result.pairs[0].tokens.decoded) == (True, 2)


def test_saved_chimeras_of_a_sound_split_again(whisper, clips, tmp_path_factory):
    on, folder = ["eager", "eager:dtype=bf16"], tmp_path_factory.mktemp("chimeras")
    found = sb.search(whisper, clips, on, limit=1)
    sb.save_chimeras(found.chimeras, folder)
    assert sb.compare(whisper, folder, on).flips == [0]


def test_an_image_encoder_brings_its_preprocessing_and_is_compared_by_neighbours(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(tmp_path / "model")
    for size in (40, 50, 60):
        Image.effect_noise((size, 45), 60).save(tmp_path / f"{size}.png")
    result = sb.compare(tmp_path / "model", tmp_path, ON)
    assert (result.ok, result.answer, result.samples) == (True, "neighbours", 3)
    with pytest.raises(sb.UsageError, match="no margin to guard"):
        sb.guard(tmp_path / "model", tmp_path, ON)


def test_a_guarded_speech_model_scores_and_does_not_generate(whisper, clips):
    guarded, features = sb.guard(whisper, clips, ON), samples(whisper, clips)[0].values["0"][None]
    guarded.counts.breaches = 1
    assert torch.equal(guarded(features), sb.exact(whisper)(features))
    with pytest.raises(sb.UsageError, match="text model can generate"):
        guarded.generate(features)


def test_an_array_of_raw_sound_is_refused(whisper, tmp_path):
    np.save(tmp_path / "raw.npy", np.zeros((2, 16000), np.float32))
    with pytest.raises(sb.UsageError, match="give sound files"):
        sb.compare(whisper, tmp_path / "raw.npy", ON)
