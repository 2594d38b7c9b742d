import pytest
import torch
import transformers

import samebits as sb
from samebits.checkpoint import Checkpoint
from samebits.comparison import sampling


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "FREE_WORK", 0)

    def record(model, prompts, on="eager", **options):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.run"
        sb.record(model, prompts, on, file, **{"new_tokens": 4, **options})
        return f"recorded:file={file}"

    return record


def test_a_language_model_is_replayed_with_and_without_the_model(llama, prompts, record):
    ours, theirs = record(llama, prompts), record(llama, prompts, "eager:batch=1", new_tokens=3, decode=2)
    same = sb.compare(llama, prompts, ["eager", ours])
    assert (same.verdict, same.samples, same.pairs[0].tokens.decoded) == ("identical", 10, 4)
    for model in (llama, None):
        result = sb.compare(model, None, [ours, theirs])
        assert (result.verdict, result.flips, result.pairs[0].tokens.decoded) == ("rounding", [], 2)
    assert sb.compare(llama, None, [theirs, "eager:batch=1"], limit=5).verdict == "identical"
    assert "prompt 1 has other tokens" in str(sb.compare(llama, [prompts[0], "ok"], [ours, "eager"]))


def test_another_language_model_is_named(llama, build, tokenizer, prompts, record):
    on = [record(llama, prompts[:2]), "eager"]
    result = sb.compare(sb.load_model(build("gpt2"), tokenizer), None, on)
    assert (result.verdict, "other weights" in result.sides[0].doubt, result.sides[1].doubt) == (
        "inconclusive",
        True,
        None,
    )
    llama.module.model.norm.variance_epsilon = 0.1
    assert "another model" in sb.compare(llama, None, on).sides[0].doubt


def test_recordings_that_wrote_other_tokens_have_flips(llama, prompts, record):
    ours, theirs = (record(llama, prompts[:8], on, new_tokens=16, decode=0) for on in ("eager", "eager:dtype=bf16"))
    result = sb.compare(None, None, [ours, theirs])
    assert (result.verdict, len(result.flips) > 0) == ("rounding", True)
    assert result.flips == sb.compare(llama, None, [ours, theirs]).flips


def test_an_encoder_is_replayed(build, tokenizer, prompts, record):
    model = sb.load_model(build("bert", transformers.AutoModelForSequenceClassification), tokenizer)
    ours, theirs = record(model, prompts), record(model, prompts, "eager:batch=1")
    assert sb.compare(model, prompts, [ours, "eager"]).verdict == "identical"
    assert sb.compare(None, None, [ours, theirs]).ok
    assert "another kind of inputs" in str(sb.compare(model, torch.ones(1, 3).long(), [ours, "eager"]))


def test_a_text_search_gives_the_same_in_pieces(llama, prompts, tmp_path):
    def found(**options):
        search = sb.search(llama, prompts[:2], ["eager", "eager:dtype=bf16"], passes=300, **options)
        return search.searched, [(each.input, each.original, each.answers) for each in search.chimeras]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "clear", lambda self: None)
        first = found(resume=tmp_path)
    assert found(resume=tmp_path) == first == found()
    assert first[1]
