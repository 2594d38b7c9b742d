import peft
import pytest
import torch

import samebits as sb
from samebits.inputs.prompts import read_prompts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"prompt": "Is it, é?", "choices": ["yes", "no"], "answer": "no"}\n'),
        ("p.JSONL", '\ufeff\r\n{"Prompt": "Is it, é?", "Choices": ["yes", "no"], "answer": 1}\r\n\r\n'),
        ("p.jsonl", '{"messages": [{"role": "user", "content": "Is it, é?"}], "choices": "yes|no", "answer": "No"}'),
        ("p.csv", 'prompt,choices,answer\n"Is it, é?",yes|no,no\n'),
        ("p.csv", '\ufeffTitle\r\nAnswer;PROMPT;choices\r\nno;Is it, é?;"[""yes"", ""no""]"\r\n;;\r\n'),
    ],
)
def test_prompts_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    (prompt,) = read_prompts(tmp_path / name, None)
    assert (prompt.text, prompt.choices, prompt.answer) == ("Is it, é?", ("yes", "no"), "no")


def test_a_text_file_has_one_prompt_on_each_line(tmp_path):
    (tmp_path / "p.txt").write_text("\ufeffone\u2028still one\r\n\r\ntwo \r\n", newline="")
    assert [each.text for each in read_prompts(tmp_path / "p.txt", None)] == ["one\u2028still one", "two"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ", "is empty"),
        ("bab " * 80, "takes 1 to 64 tokens"),
        ("bab " * 45, "and 16 new ones"),
        ({"prompt": "bab", "choices": ["A 1", "A 2"]}, "cannot be told apart"),
        ({"prompt": "bab", "choices": ["A", "B"], "answer": "C"}, "none of A, B"),
        ({"title": "bab", "body": "dog"}, "no prompt in prompt 1"),
    ],
)
def test_a_bad_prompt_is_named_and_nothing_is_cut(llama, prompt, message):
    with pytest.raises(sb.UsageError, match=message):
        sb.compare(llama, ["bab", prompt], ["eager", "eager"])


def test_the_chat_template_is_used(llama):
    (prompt,) = read_prompts([{"role": "system", "content": "bab"}, {"role": "user", "content": "dog"}], None)
    assert llama.text.render(prompt) == "<s>system\nbab</s><s>user\ndog</s><s>assistant"


def test_a_folder_keeps_its_dtype_and_says_so(build, tokenizer, prompts, tmp_path):
    for part in (build("llama").bfloat16(), tokenizer):
        part.save_pretrained(tmp_path)
    result = sb.compare(tmp_path, prompts[:2], ["eager", "eager:threads=1,device=cpu"], new_tokens=2, isolate=True)
    assert (result.ok, "loaded as bfloat16" in str(result)) == (True, True), str(result)


def test_an_adapter_loads_merged_or_not_and_never_from_a_pickle(build, tokenizer, tmp_path):
    base, tokens = build("llama"), torch.arange(9)[None]
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path / "base")
    plain, base.name_or_path = base(tokens).logits, str(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "lora")
    adapted.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert (adapted(tokens).logits - plain).abs().max() > 0.1
    for suffix, has_lora in (("", True), ("@merged", False)):
        model = sb.load_model(f"{tmp_path}/lora{suffix}")
        assert ("lora" in str(model.module), model.text.kind) == (has_lora, "causal")
        torch.testing.assert_close(model.module(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)
    with pytest.raises(sb.UsageError, match="pickles are not read"):
        sb.load_model(tmp_path / "pickled")
