import pytest

import samebits as sb
from samebits.inputs.prompts import are_prompts, read_prompts

USER = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    "keys",
    [
        ("prompt", "text_pair"),
        ("text", "text_pair"),
        ("query", "passage"),
        ("query", "text"),
        ("Question", "Context"),
        ("sentence1", "sentence2"),
        ("premise", "hypothesis"),
    ],
)
def test_the_usual_spellings_of_a_pair(keys):
    rows = [{keys[1]: "b", "id": "x1", keys[0]: "a"}]
    assert are_prompts(rows, text=object())
    assert [(prompt.text, prompt.pair) for prompt in read_prompts(rows, None)] == [("a", "b")]


@pytest.mark.parametrize(
    ("row", "contents"),
    [
        ({"system": "s", "prompt": "a"}, ["s", "a"]),
        ({"system": "s", "messages": [USER]}, ["s", "a"]),
        ({"instruction": "a", "input": "b", "output": "c"}, ["a\n\nb"]),
        ({"instruction": "a", "input": "", "tools": []}, ["a"]),
        ({"prompt": "a", "messages": [USER | {"tool_calls": None}]}, ["a"]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, ["a"]),
    ],
)
def test_every_part_of_a_prompt_is_used(row, contents):
    assert [message["content"] for message in read_prompts([row], None)[0].messages] == contents


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": "a", "tools": [{"name": "f"}]}, "tools"),
        ({"prompt": "a", "image": "cat.png"}, "image"),
        ({"prompt": "a", "query": "b"}, "query"),
        ({"prompt": "a", "history": [["b", "c"]]}, "history"),
        ({"prompt": "b", "messages": [USER]}, "prompt"),
        ({"prompt": "a", "text_pair": 5}, "text_pair"),
        ({"query": "a", "passage": "b", "text_pair": "c"}, "text_pair"),
        ({"messages": [USER | {"name": "Ann"}]}, "name"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}]}, "image_url"),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}, USER]}, "two system"),
    ],
)
def test_what_the_model_would_not_get_is_refused_by_name(row, name):
    with pytest.raises(sb.UsageError, match=name):
        read_prompts([row], None)


def test_metadata_is_named_and_passed_over(caplog):
    (prompt,) = read_prompts([{"prompt": "a", "ticket_id": "x", "stars": 4}], None)
    assert (prompt.text, prompt.pair) == ("a", None) and "ticket_id, stars" in caplog.text
