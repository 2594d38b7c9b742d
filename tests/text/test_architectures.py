"""A sample of the sweep in benchmarks/architectures.py, and the mistakes that must stay faults beside it."""

import inspect

import pytest
import torch
import transformers
from helpers import against, faults
from tiny_architectures import END, PROMPTS, build

import samebits as sb
from samebits.models.copying import weights_digest
from samebits.tasks.prompting import Generate, prompt_call

SOUND = ("identical", "rounding")


def compared(model, tokenizer, second="eager:batch=1"):
    return sb.compare(sb.load_model(model, tokenizer), PROMPTS, ["eager", second], new_tokens=3)


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("causal", "falcon_mamba", {}),
        ("causal", "mamba", {"use_bias": True}),
        ("causal", "rwkv", {}),
        ("causal", "recurrent_gemma", {}),
        ("causal", "bart", {}),
        ("causal", "bert", {"is_decoder": False}),
        ("causal", "qwen3_moe", {}),
        ("encoder-decoder", "t5gemma", {}),
        ("encoder-decoder", "switch_transformers", {}),
        ("classifier", "qwen2", {"pad_token_id": END}),
        ("classifier", "llama", {"pad_token_id": None}),
        ("classifier", "bloom", {"pad_token_id": None}),
        ("classifier", "convbert", {}),
        ("classifier", "xlnet", {}),
    ],
)
def test_a_healthy_architecture_is_not_faulty(kind, family, settings):
    result = compared(*build(kind, family, **settings))
    assert result.verdict in SOUND, str(result)


def test_a_leak_hardly_larger_than_rounding_is_found():
    trained, tokenizer = build("classifier", "convbert")
    torch.manual_seed(0)
    result = compared(type(trained)(trained.config).eval(), tokenizer)
    assert result.verdict in SOUND, str(result)


@pytest.mark.parametrize("family", ["mamba", "rwkv", "recurrent_gemma", "marian"])
def test_decoding_uses_the_cache_and_gives_the_logits_of_generate(family):
    model, tokenizer = build("causal", family, eos_token_id=None, forced_eos_token_id=None)
    text, rows, widths = sb.load_model(model, tokenizer).text, tokenizer(PROMPTS)["input_ids"], []

    def forward(step):
        widths.append(step.kwargs["input_ids"].shape[1])
        return step.on(model)

    decoding = Generate.of(text, 3, True)
    with torch.no_grad():
        written = decoding.serve(forward, prompt_call(decoding, rows), {})["logits"]
    # In Transformers 5.22, RecurrentGemma keeps its state in its layers, so each step gets the whole text.
    hands_over_cache = family != "recurrent_gemma" or "cache" in inspect.signature(model.forward).parameters
    assert 3 * widths.count(1) == (2 * len(widths) if hands_over_cache else 0)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for row, logits in zip(rows, written, strict=True):
        expected = torch.cat(model.generate(torch.tensor([row]), **options).logits)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mamba", "mistral"])
def test_right_padding_does_not_lie_between_a_prompt_and_its_continuation(family):
    result = compared(*build("causal", family), "eager:padding=right")
    assert result.verdict in SOUND, str(result)


@pytest.mark.parametrize(("kind", "family", "side"), [("causal", "rwkv", "left"), ("classifier", "fnet", "right")])
def test_padding_that_a_model_cannot_ignore_is_stated_and_is_a_fault_when_asked_for(kind, family, side):
    result = compared(*build(kind, family), f"eager:padding={side}")
    assert [label for label, _ in faults(result)] == [f"eager:padding={side}"]
    assert any("cannot ignore" in note for note in result.notes)


@pytest.mark.parametrize(("kind", "family"), [("causal", "mamba"), ("causal", "bloom"), ("classifier", "bert")])
def test_a_server_that_drops_the_mask_is_a_fault(kind, family):
    model, tokenizer = build(kind, family)

    def served(attention_mask=None, **inputs):
        return model(**inputs)

    assert faults(against(sb.load_model(model, tokenizer), PROMPTS, served)) == [("served", "values")]


def with_hook(model):
    def unmask(module, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model.register_forward_pre_hook(unmask, with_kwargs=True)


def with_subclass(model):
    class Unmasked(type(model.bert)):
        def forward(self, *args, attention_mask=None, **inputs):
            return super().forward(*args, **inputs)

    model.bert.__class__ = Unmasked


def with_attention(model):
    def unmasked(module, query, key, value, mask, **_):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2), None

    transformers.AttentionInterface.register("unmasked", unmasked)
    model.set_attn_implementation("unmasked")


@pytest.mark.parametrize("change", [with_hook, with_subclass, with_attention])
def test_code_of_your_own_that_ignores_the_mask_is_not_excused(change):
    model, tokenizer = build("classifier", "bert")
    change(model)
    assert faults(compared(model, tokenizer)) == [("eager", "values")]


def test_a_pad_token_that_the_model_cannot_embed_is_not_used():
    model, tokenizer = build("causal", "llama")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    assert compared(model, tokenizer).verdict in SOUND


def test_loading_leaves_a_model_that_rescales_itself_untouched():
    model, tokenizer = build("causal", "rwkv", rescale_every=1)
    before = weights_digest(model)
    loaded = sb.load_model(model, tokenizer)
    assert weights_digest(model) == before
    assert sb.compare(loaded, PROMPTS, ["eager", "eager:batch=1"], new_tokens=3).verdict in SOUND
