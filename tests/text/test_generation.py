import json

import pytest
import torch
import transformers
from helpers import against, faults

import samebits as sb
from samebits.comparison.criteria.rounding import RoundingCriterion
from samebits.inputs.prompts import read_prompts
from samebits.tasks.prompting import Generate, prompt_call
from samebits.tasks.tokens import kl_divergence


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_every_serving_condition_is_rounding_on_a_healthy_model(build, tokenizer, prompts, family):
    conditions = ["batch=1", "padding=right", "cache=off", "attention=eager", "neighbours=noise", "dtype=bf16"]
    on = ["eager", "eager", *(f"eager:{each}" for each in conditions)]
    result = sb.compare(sb.load_model(build(family), tokenizer), prompts[:5], on, new_tokens=5)
    assert (result.verdict, result.pairs[0].verdict) == ("rounding", "identical"), str(result)
    assert [pair.flips for pair in result.pairs[:-1]] == [[]] * 6


@pytest.mark.parametrize("backend", ["eager", "eager:padding=right", "eager:cache=off"])
def test_decoding_writes_what_generate_writes(llama, prompts, backend):
    encoded = [llama.text.encode(each) for each in read_prompts(prompts, None)]
    written = sb.run(llama, prompt_call(Generate.of(llama.text, 6, False), encoded), backend)["tokens"]
    for tokens, row in zip(encoded, written, strict=True):
        expected = llama.module.generate(torch.tensor([tokens]), max_new_tokens=6, do_sample=False)[0, len(tokens) :]
        assert row[row >= 0].tolist() == expected.tolist()


def test_the_compiled_model_is_the_one_that_decodes(llama, prompts):
    result = sb.compare(llama, prompts, ["eager", "inductor"], new_tokens=6)
    assert result.verdict == "rounding", str(result)
    scoring, repeat, decoding = 2, 1, 6
    work = result.sides[1].evidence.work
    assert (work.split()[0], work.split()[-2]) == ("2", str(scoring + repeat + decoding))


def test_an_export_is_scored_and_its_missing_cache_is_stated(llama, prompts):
    result = sb.compare(llama, prompts[:4], ["eager", "onnxruntime"], new_tokens=3)
    assert (result.verdict, "keeps no KV cache" in str(result)) == ("rounding", True), str(result)


def test_a_wrong_padding_mask_is_caught(llama, prompts):
    def served(attention_mask, **inputs):
        return llama.module(attention_mask=torch.ones_like(attention_mask), **inputs)

    assert faults(against(llama, prompts, served)) == [("served", "values")]


def test_positions_that_are_off_only_under_cached_decoding_are_caught(llama, prompts):
    def served(position_ids, **inputs):
        return llama.module(position_ids=position_ids + (llama.text.cache_name in inputs), **inputs)

    assert against(llama, prompts, served, decode=0).ok
    result = against(llama, prompts, served)
    assert (faults(result), "(only in token-by-token" in result.faults[0].message) == ([("served", "values")], True)


def test_decoding_is_not_blamed_for_a_prompt_that_teacher_forcing_left_unjudged(llama, prompts, monkeypatch):
    def served(**inputs):
        output = llama.module(**inputs)
        output.logits = output.logits * 1.01
        return output

    judge = RoundingCriterion.judge
    monkeypatch.setattr(RoundingCriterion, "judge", lambda self, case: judge(self, case) if case.stage else ())
    assert (
        against(llama, prompts[:2], served, new_tokens=2)
        .faults[0]
        .message.endswith("(seen in token-by-token decoding)")
    )


def test_a_fault_in_one_unlikely_logit_is_caught(llama, prompts):
    def served(**inputs):
        output = llama.module(**inputs)
        output.logits[..., 77] -= 0.01
        return output

    assert against(llama, prompts, served).verdict == "fault"


def test_a_backend_that_silently_runs_uncompiled_is_inconclusive(llama, prompts):
    with torch._dynamo.config.patch(disable=True):
        assert sb.compare(llama, prompts[:2], ["eager", "inductor"], new_tokens=2).verdict == "inconclusive"


def test_flips_show_both_texts_and_where_they_part(llama, prompts, tmp_path):
    result = sb.compare(llama, prompts * 2, ["eager", "eager:dtype=bf16"], decode="all", new_tokens=24)
    tokens = result.pairs[0].tokens
    assert (result.verdict, tokens.decoded) == ("rounding", 20)
    assert [each.index for each in tokens.divergences] == result.flips != []
    assert all(each.first != each.second and each.margin < 0.5 for each in tokens.divergences)
    sb.write_html(result, tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count("<mark>") == 2 * len(result.flips)
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize("size", [1e-5, 1e-2, 1.0])
def test_kl_divergence_holds_where_float32_would_drown_it(size):
    one = torch.randn(4, 5000) * 3
    other = one + size * torch.randn_like(one)
    first, second = one.double().log_softmax(1), other.double().log_softmax(1)
    torch.testing.assert_close(kl_divergence(one, other), (first.exp() * (first - second)).sum(1), rtol=1e-2, atol=0)


def test_accuracy_on_choices(llama, prompts):
    rows = [{"prompt": each, "choices": ["A", "B"], "answer": answer} for each in prompts[:3] for answer in "AB"]
    assert [side.accuracy.count for side in sb.compare(llama, rows, ["eager", "eager"], new_tokens=1).sides] == [3, 3]


def test_a_classifier_is_checked_against_its_unpadded_self(build, tokenizer, prompts):
    model = sb.load_model(build("bert", transformers.AutoModelForSequenceClassification), tokenizer)
    result = sb.compare(
        model, [{"prompt": each, "label": 1} for each in prompts], ["eager", "eager:batch=1", "eager:padding=left"]
    )
    assert (faults(result), result.sides[0].accuracy.total) == ([("eager:padding=left", "values")], 10)


def test_an_embedding_model_reports_cosine_distance_and_neighbours(build, tokenizer, prompts):
    result = sb.compare(
        sb.load_model(build("bert", transformers.AutoModel), tokenizer), prompts, ["eager", "eager:dtype=bf16"]
    )
    assert (result.verdict, result.answer, result.pairs[0].flip_rate.total) == ("rounding", "neighbours", 10)
    assert 1e-7 < result.pairs[0].max_cosine_distance < 1e-2


def test_the_sweep_ranks_precision_first(llama, prompts):
    result = sb.sweep(llama, prompts, limit=4, new_tokens=3)
    assert (result.conditions[0].name, result.verdict, result.skipped) == ("dtype=bf16", "rounding", [])
    assert {each.name.partition("=")[0] for each in result.conditions} >= {"batch", "neighbours", "padding", "cache"}


def test_the_sweep_tries_no_condition_that_would_change_nothing(llama, prompts):
    result = sb.sweep(llama, prompts, "eager:batch=1,threads=1", limit=3, new_tokens=1, decode=0)
    tried = {each.name: each.pair.first.evidence.details["batch sizes"] for each in result.conditions}
    assert [tried[name] for name in ("batch=1", "padding=right", "neighbours=noise", "threads=2")] == [*"3331"]
    assert len(sb.sweep(llama, prompts, limit=1, new_tokens=1, decode=0).skipped) == 3


def test_locate_does_not_pass_a_fault_that_only_decoding_has(llama, prompts):
    def served(**given):
        output = llama.module(**given)
        output.logits += given["input_ids"].shape[1] == 1
        return output

    assert sb.locate(llama, prompts[:2], ["eager", sb.Backend.from_callable(served)], new_tokens=2).verdict == "fault"


def test_a_serving_condition_that_would_do_nothing_is_refused(mlp, x):
    for option in ("padding=left", "attention=eager"):
        with pytest.raises(sb.UsageError, match=option[:-5]):
            sb.compare(mlp, x, ["eager", f"eager:{option}"])
