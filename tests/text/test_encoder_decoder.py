import pytest
import torch
import transformers
from helpers import against, faults

import samebits as sb
from samebits.inputs.prompts import read_prompts
from samebits.tasks.prompting import Generate, prompt_call

SIZES = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "initializer_factor": 2.0},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    | {"init_std": 0.2, "forced_eos_token_id": None},
}


def saved(tokenizer, folder, family):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(tokenizer), "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **SIZES[family], **tokens)
    for part in (transformers.AutoModelForSeq2SeqLM.from_config(config), tokenizer):
        part.save_pretrained(folder)
    return sb.load_model(folder)


@pytest.fixture(scope="module")
def t5(tokenizer, tmp_path_factory):
    return saved(tokenizer, tmp_path_factory.mktemp("t5"), "t5")


@pytest.mark.parametrize("family", SIZES)
@pytest.mark.parametrize("backend", ["eager", "eager:cache=off"])
def test_a_reply_is_what_generate_writes(tokenizer, tmp_path, prompts, family, backend):
    model = saved(tokenizer, tmp_path, family)
    encoded = [model.text.encode(each) for each in read_prompts(prompts[:4], None)]
    written = sb.run(model, prompt_call(Generate.of(model.text, 6, False), encoded), backend)["tokens"]
    for tokens, row in zip(encoded, written, strict=True):
        assert row[row >= 0].tolist() == model.module.generate(torch.tensor([tokens]), max_new_tokens=6)[0, 1:].tolist()


def test_healthy_backends_are_rounding(t5, prompts):
    on = ["eager", "eager:batch=1", "eager:padding=left", "eager:cache=off", "inductor:compiler=aot_eager"]
    result = sb.compare(t5, prompts[:5], on, new_tokens=4)
    assert (result.verdict, result.flips) == ("rounding", []), str(result)


def test_a_fault_in_cached_decoding_alone_is_caught(t5, prompts):
    def served(**inputs):
        output = t5.module(**inputs)
        output.logits = output.logits * (1.5 if t5.text.cache_name in inputs else 1)
        return output

    assert against(t5, prompts, served, decode=0).ok
    assert faults(against(t5, prompts, served)) == [("served", "values")]


def test_a_recording_replays(t5, prompts, tmp_path):
    sb.record(t5, prompts[:3], "eager", tmp_path / "t5.run", new_tokens=3)
    assert sb.compare(t5, None, [f"recorded:file={tmp_path / 't5.run'}", "eager"]).verdict == "identical"


def test_the_guard_falls_back_on_its_own_encoder(t5, prompts):
    guarded, tokens = sb.guard(t5, prompts[:3], ["eager", "openblas"]), torch.randint(2, 200, (2, 9))
    guarded.counts.breaches = 1
    settings = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True}
    ours, exact = (each.generate(tokens, **settings).scores for each in (guarded, sb.exact(t5)))
    assert torch.equal(torch.stack(ours), torch.stack(exact))
    with pytest.raises(sb.UsageError, match="encoder must run again"):
        guarded(encoder_outputs=t5.module.get_encoder()(tokens), decoder_input_ids=tokens)


def test_every_other_verb_runs(t5, prompts):
    on = ["eager", "eager:dtype=bf16"]
    assert sb.search(t5, prompts[:2], on).chimeras
    assert sb.scan(t5, prompts, ["eager", "openblas"]).suspicious is False
    assert sb.locate(t5, prompts[:2], on, new_tokens=2).module in dict(t5.module.named_modules())


@pytest.mark.parametrize("cache", [True, False])
def test_the_served_backend_runs_the_encoder_of_a_guarded_model(t5, prompts, cache):
    encoded = []

    def served(**inputs):
        encoded.append("encoder_outputs" not in inputs)
        return t5.module(**inputs)

    guarded = sb.guard(t5, prompts[:3], ["eager"], serve=sb.Backend.from_callable(served))
    tokens, settings = torch.randint(2, 200, (2, 9)), {"max_new_tokens": 3, "min_new_tokens": 3, "use_cache": cache}
    encoded.clear()
    assert torch.equal(guarded.generate(tokens, **settings), sb.exact(t5).generate(tokens, **settings))
    assert encoded == [True, not cache, not cache]


def test_the_guard_lets_forced_tokens_through(tokenizer, tmp_path, prompts):
    bart, tokens = saved(tokenizer, tmp_path, "bart"), torch.randint(2, 200, (2, 9))
    guarded = sb.guard(bart, prompts[:3], ["eager"], serve="openblas")
    guarded.counts.breaches = 1
    settings = {"max_new_tokens": 5, "forced_bos_token_id": 7, "forced_eos_token_id": 1}
    assert torch.equal(guarded.generate(tokens, **settings), sb.exact(bart).generate(tokens, **settings))


@pytest.mark.parametrize("family", SIZES)
def test_embedding_noise_reaches_the_encoder_and_the_decoder(tokenizer, tmp_path, family):
    model, tokens = saved(tokenizer, tmp_path, family).module, torch.randint(2, 200, (2, 9))
    plain, noisy = model(tokens, decoder_input_ids=tokens), sb.embedding_noise(model)
    assert not torch.equal(noisy.get_encoder()(tokens).last_hidden_state, plain.encoder_last_hidden_state)
    heard = (plain.encoder_last_hidden_state,)
    assert not torch.equal(noisy(encoder_outputs=heard, decoder_input_ids=tokens).logits, plain.logits)
