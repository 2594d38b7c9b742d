from dataclasses import replace

import pytest
import torch

import samebits as sb

ON = ["eager", "openblas"]


@pytest.fixture
def tokens():
    return torch.randint(2, 200, (2, 12))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.float32), ("gpt2", torch.float32), ("qwen2", torch.bfloat16)]
)
def test_exact_decoding_with_a_cache_and_padding_equals_one_pass_alone(build, tokens, family, dtype, attention):
    model = build(family).to(dtype)
    model.set_attn_implementation(attention)
    exact, mask = sb.exact(model), (torch.arange(12) >= torch.tensor([[5], [0]])).long()
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    decoded = exact.generate(tokens, attention_mask=mask, pad_token_id=0, **settings)
    whole = exact(decoded.sequences[:1, 5:-1]).logits[0, -6:]
    assert sb.output_hash(torch.stack(decoded.logits)[:, 0]) == sb.output_hash(whole.float())


def test_an_exact_model_takes_prompts_and_samples_on_request(llama, prompts, tokens):
    exact = sb.exact(llama)
    on = ["eager", "eager:batch=1,cache=off,padding=right"]
    assert sb.compare(sb.load_model(exact, llama.text.tokenizer), prompts[:3], on, new_tokens=3).verdict == "identical"
    assert exact.generate(tokens[:1], do_sample=True, top_p=0.9, max_new_tokens=2, min_new_tokens=2).shape == (1, 14)


def test_guarded_decoding_writes_the_exact_tokens_where_the_backend_would_not(llama, prompts, tokens):
    rough = sb.Backend.from_callable(lambda **inputs: _blurred(llama.module(**inputs)), "rough")
    guarded, settings = sb.guard(llama, prompts, ["eager"], serve=rough), {"max_new_tokens": 30, "min_new_tokens": 30}
    assert torch.equal(guarded.generate(tokens, **settings), sb.exact(llama).generate(tokens, **settings))
    assert 0 < guarded.counts.stepped_in < guarded.counts.served == 60 and not guarded.counts.breaches


def _blurred(output):
    output.logits = output.logits + 0.01 * torch.arange(output.logits.shape[-1]).sin()
    return output


def test_a_guarded_step_recomputes_its_prefix(llama, prompts, tokens):
    guarded, name = sb.guard(llama, prompts, ON, serve="openblas", spot_check=0), llama.text.cache_name
    output = guarded(tokens[:, :10], use_cache=True)
    output = guarded(tokens[:, 10:11], **{name: output[name]})
    guarded.counts.breaches = 1
    assert torch.equal(guarded(tokens[:, 11:], **{name: output[name]}).logits, sb.exact(llama)(tokens).logits[:, -1:])
    with pytest.raises(sb.UsageError, match="filled or cut elsewhere"):
        guarded(tokens[:, :1], **{name: llama.module(tokens)[name]})


@pytest.mark.parametrize("setting", [{"do_sample": True}, {"num_beams": 2}, {"repetition_penalty": 1.3}])
def test_the_guard_refuses_decoding_that_it_cannot_vouch_for(llama, prompts, tokens, setting):
    with pytest.raises(sb.UsageError, match=r"use sb\.exact"):
        sb.guard(llama, prompts[:2], ON).generate(tokens, max_new_tokens=2, **setting)


def test_noise_and_tuning_move_a_copy_a_little(llama, prompts, tokens):
    before = llama.module(tokens).logits
    for defended in (sb.embedding_noise(llama), sb.fine_tune(llama, prompts, steps=2)):
        after = defended(tokens).logits
        assert 1e-4 < (after - before).abs().max() < 0.5 and torch.equal(after, defended(tokens).logits)
    assert torch.equal(llama.module(tokens).logits, before)


def test_harden_measures_a_language_model(llama, prompts):
    result = sb.harden(llama, prompts[:4], ON, budget=0.3, search_samples=1)
    assert [each.defence for each in result.trials if each.problem] == ["keyed-noise"]
    assert result.recommended.holds and next(each for each in result.trials if each.defence == "exact").same_bits


def test_rotary_frequencies_from_another_processor_change_no_bit(build, tokens):
    model = build("llama")
    bits, frequencies = sb.output_hash(sb.exact(model)(tokens).logits), model.model.rotary_emb.inv_freq
    frequencies.copy_(frequencies.nextafter(torch.tensor(9.0)))
    assert sb.output_hash(sb.exact(model)(tokens).logits) == bits
    frequencies.mul_(2)
    assert sb.output_hash(sb.exact(model)(tokens).logits) != bits


def test_a_decoding_loop_may_write_each_token_into_one_tensor(llama, prompts, tokens):
    guarded, name = sb.guard(llama, prompts[:2], ON, spot_check=0), llama.text.cache_name
    guarded.calibration = replace(guarded.calibration, distance=1e-30)
    output, slot = guarded(tokens[:, :9], use_cache=True), tokens[:, :1].clone()
    for step in (9, 10, 11):
        guarded.counts.breaches = int(step == 11)
        output = guarded(slot.copy_(tokens[:, step, None]), **{name: output[name]})
    assert torch.equal(output.logits, sb.exact(llama)(tokens).logits[:, -1:])


def test_a_step_that_cannot_be_run_again_is_refused(llama, prompts, tokens):
    guarded, name = sb.guard(llama, prompts[:2], ON), llama.text.cache_name
    with pytest.raises(sb.UsageError, match="name every argument"):
        guarded(tokens, torch.ones_like(tokens))
    with pytest.raises(sb.UsageError, match="return_dict=True"):
        guarded(tokens[:, :1], return_dict=False, **{name: guarded(tokens)[name]})
