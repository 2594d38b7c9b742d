import pytest
import torch
import transformers

import samebits as sb

ON = ["eager", "eager:dtype=bf16"]


@pytest.mark.parametrize("choices", [None, ["A", "B"]])
def test_found_strings_are_near_their_prompts_and_split_again_when_saved(llama, prompts, choices, tmp_path):
    found = sb.search(llama, [{"prompt": each, "choices": choices} for each in prompts[:5]], ON)
    assert len(found.chimeras) == 5
    for each in found.to_dict()["chimeras"]:
        words, original = each["input"].split(), prompts[each["index"]].split()
        assert sum(new != old for new, old in zip(words, original, strict=False)) <= 3
        assert len(words) <= len(original) + 4
    sb.save_chimeras(found.chimeras, tmp_path)
    assert sb.compare(llama, tmp_path, ON).flips == list(range(5))


def test_twin_tokens_reach_a_float32_gap(build, tokenizer, prompts):
    module = build("llama")
    rows = tokenizer.convert_tokens_to_ids(list("QRSTUVWXYZ"))
    weights = module.get_input_embeddings().weight.data
    weights[rows] = weights[rows[0]] + torch.randn(10, 32) * torch.logspace(-5, -2, 10)[:, None]
    found = sb.search(sb.load_model(module, tokenizer), prompts[:4], ["eager", "eager:attention=eager"], passes=1200)
    assert len(found.chimeras) >= 3
    assert all(each.input[-1] in "QRSTUVWXYZ" for each in found.chimeras)


def test_a_classifier(build, tokenizer, prompts):
    model = sb.load_model(build("bert", transformers.AutoModelForSequenceClassification), tokenizer)
    found = sb.search(model, prompts[:4], ON)
    assert [set(each.answers.values()) for each in found.chimeras] == [{0, 1}] * 4


def test_backends_with_the_same_bits_have_none(llama, prompts):
    found = sb.search(llama, prompts[:1], ["eager", "eager"], passes=200)
    assert (found.chimeras, found.differed) == ([], False)


def test_an_audit_of_prompts_shows_the_strings(llama, prompts, tmp_path):
    result = sb.audit(llama, prompts[:2], ON, new_tokens=2)
    sb.write_html(result, tmp_path / "r.html")
    assert result.chimeras[1].input in (tmp_path / "r.html").read_text()
