import io
import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from torch import nn

import samebits as sb
from samebits.inputs.loading import open_source
from samebits.inputs.prompts import are_prompts, read_prompts
from samebits.inputs.sample import InputSpec

TEXTS = ["First one", "Be short, prompt, and kind", "Red, green, or blue?"]
LINES = "\n".join(TEXTS)
FEATURES = [[1.5, -2], [0.25, 4000]]


def numbered(separator):
    return "\n".join(f"{place}{separator}{text}" for place, text in enumerate(TEXTS))


def written(folder, name, content):
    file = folder / name
    if isinstance(content, dict):
        pq.write_table(pa.table(content), file)
    else:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def outputs(model, inputs):
    return torch.cat(sb.run(model, inputs))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", f"id;prompt\n{numbered(';')}"),
        ("p.csv", f"id;review\n{numbered(';')}"),
        ("p.csv", f"sep=;\nMy prompts, May;\n\n;Text\n{numbered(';')}"),
        ("p.csv", f"Question\n{LINES}"),
        ("p.csv", f"User message\n{LINES}"),
        ("p.csv", f"A title\n\ninstruction\n{LINES}"),
        ("p.tsv", f"id\ttext\n{numbered(chr(9))}"),
        ("p.txt", f"id\tprompt\r\n{numbered(chr(9))}".encode("utf-16")),
        ("p.txt", LINES.encode("utf-16")),
        ("p.json", json.dumps(TEXTS, indent=1)),
        ("p.json", json.dumps([{"question": text, "id": 1} for text in TEXTS])),
        ("p.json", json.dumps({"prompts": TEXTS})),
        ("p.json", "\n".join(json.dumps({"body": text}) for text in TEXTS)),
        ("p.parquet", {"prompt": TEXTS, "stars": [1, 2, 3], "__index_level_0__": [7, 8, 9]}),
        ("p.parquet", {"messages": [[{"role": "user", "content": text}] for text in TEXTS]}),
    ],
)
def test_prompts_as_people_keep_them(tmp_path, name, content):
    file = written(tmp_path, name, content)
    assert are_prompts(file, None)
    assert [prompt.text for prompt in read_prompts(file, None)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "query,passage\na,b"),
        ("p.json", '[{"premise": "a", "hypothesis": "b", "label": -1}]'),
        ("p.parquet", {"sentence1": ["a"], "sentence2": ["b"], "idx": [0]}),
    ],
)
def test_pairs_in_files(tmp_path, name, content):
    (prompt,) = read_prompts(written(tmp_path, name, content), None)
    assert (prompt.text, prompt.pair, prompt.answer) == ("a", "b", None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", "a,b,label\n1.5,-2,1\n0.25,4000,0"),
        ("x.csv", ",a,b,target\n7,1.5,-2,1\n8,0.25,4e3,0"),
        ("x.csv", "Unnamed: 0,id,a,b,y\n0,7,1.5,-2,1.0\n1,8,0.25,4000,0.0"),
        ("x.csv", "Run 3;;\na;b;Label\n1,5;-2;1\n0,25;4000;0"),
        ("x.txt", "a\tb\tlabel\r\n1.5\t-2\t1\r\n0.25\t4000\t0".encode("utf-16")),
        ("x.json", '[{"a": 1.5, "b": -2, "label": 1}, {"b": 4000, "a": 0.25, "label": 0}]'),
        ("x.parquet", {"a": [1.5, 0.25], "b": [-2, 4000], "label": [1, 0], "__index_level_0__": [7, 8]}),
    ],
)
def test_features_as_people_keep_them(tmp_path, name, content):
    file = written(tmp_path, name, content)
    samples = list(open_source(file, InputSpec()).read())
    assert not are_prompts(file, None)
    assert [(sample.values["0"].tolist(), sample.label) for sample in samples] == [*zip(FEATURES, [1, 0], strict=True)]


@pytest.mark.parametrize("text", ["1.5,-2\n0.25,4000", "0,1\n1.5,-2\n0.25,4000", "# a,b\n1.5,-2\n0.25,4000"])
def test_a_plain_array_keeps_its_first_row(tmp_path, text):
    assert outputs(nn.Identity(), written(tmp_path, "x.csv", text)).tolist() == FEATURES


@pytest.mark.parametrize(
    ("text", "prompts"), [("Review\nGood\ntext\nok", ["Good", "text", "ok"]), ("text,label\n12,1\n13,0", ["12", "13"])]
)
def test_a_prompt_may_look_like_a_header_or_a_number(tmp_path, text, prompts):
    file = written(tmp_path, "p.csv", text)
    assert are_prompts(file, text=object())
    assert [prompt.text for prompt in read_prompts(file, None)] == prompts


def test_an_index_with_a_name_is_no_feature_and_is_named(tmp_path, caplog):
    table = pa.table({"a": [1.5, 0.25], "day": [7, 8], "b": [-2, 4000]})
    pq.write_table(table.replace_schema_metadata({"pandas": '{"index_columns": ["day"]}'}), tmp_path / "x.parquet")
    assert outputs(nn.Identity(), tmp_path / "x.parquet").tolist() == FEATURES
    assert "x.parquet: day." in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "a,b,colour\n1,2,red", "text in colour"),
        ("x.csv", "a,b\n1,2\n3,\n4,5", "line 3 .* no value for b"),
        ("x.csv", "a,b\n1,2\n3,n/a\n4,5", "Line 3 has 'n/a'"),
        ("x.csv", "a;b\n1,234;2\n3;4", "thousands or decimals"),
        ("x.csv", 'a,b\n"1,234.5",2', "Line 2 has '1,234.5'"),
        ("x.csv", "a,A\n1,2", "two columns"),
        ("x.csv", "a,b\n1,2\n1,2,3\n1,2", "more cells"),
        ("x.csv", LINES, "no header row"),
        ("x.parquet", {"a": [[1, None]]}, "no value for a"),
        ("x.jsonl", '{"a": 1, "a": 2}', "comes twice"),
    ],
)
def test_an_unclear_table_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(sb.UsageError, match=message):
        sb.run(nn.Identity(), written(tmp_path, name, content))


def test_the_models_width_settles_whether_y_is_a_feature(tmp_path):
    file = written(tmp_path, "x.csv", "x,y,z\n1,2,3")
    for model, row in ((nn.Linear(3, 1), [1.0, 2, 3]), (nn.Linear(2, 1), [1.0, 3])):
        assert torch.equal(outputs(model.eval(), file), model(torch.tensor([row])))
    with pytest.raises(sb.UsageError, match="text in colour"):
        sb.run(nn.Linear(2, 1), written(tmp_path, "x.csv", "a,colour,label\n1,red,0"))


@pytest.mark.parametrize("kind", [pa.large_binary(), pa.binary_view(), pa.dictionary(pa.int32(), pa.binary())])
def test_pictures_in_every_binary_type(tmp_path, kind):
    Image.new("RGB", (5, 4)).save(png := io.BytesIO(), "PNG")
    file = written(tmp_path, "x.parquet", {"id": [1], "photo": pa.array([png.getvalue()], kind), "text": ["a cat"]})
    assert outputs(nn.Identity(), file).shape == (1, 3, 4, 5)


@pytest.mark.parametrize("name", ["y", "target", "label"])
def test_an_array_that_the_model_takes_is_an_input(tmp_path, name):
    arrays = {"x": np.float32([[1, 2]]), name: np.float32([[10, 20]])}
    np.savez(tmp_path / "a.npz", **arrays)
    save_file(arrays, tmp_path / "a.safetensors")
    written(tmp_path, "a.parquet", {key: array.tolist() for key, array in arrays.items()})
    ports = [onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, ["n", 2]) for key in ("x", name, "sum")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", name], ["sum"])], "g", ports[:2], ports[2:])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "m.onnx")
    function = eval(f"lambda x, {name}=0: x + {name}")
    for model in (function, tmp_path / "m.onnx"):
        for inputs in (tmp_path / "a.npz", tmp_path / "a.safetensors", tmp_path / "a.parquet", [arrays]):
            assert outputs(model, inputs).tolist() == [[11, 22]]
    assert outputs(function, written(tmp_path, "a.csv", f"x,{name}\n1,10")).tolist() == [11]
    assert outputs(function, [[torch.ones(1, 2), torch.tensor([3])]]).tolist() == [[4, 4]]
    assert outputs(lambda x: x, tmp_path / "a.npz").tolist() == [[1, 2]]


def test_chosen_columns_from_python(tmp_path):
    file = written(tmp_path, "t.csv", "Title,body,b,a\nHi,There,-2,1.5\nHo,Here,4000,0.25")
    with pytest.raises(sb.UsageError, match="--column"):
        read_prompts(file, None)
    assert [(prompt.text, prompt.pair) for prompt in read_prompts(sb.Columns(file, "body", "title"), 1)] == [
        ("There", "Hi")
    ]
    assert outputs(nn.Identity(), sb.Columns(file, "a", "b")).tolist() == FEATURES
    with pytest.raises(sb.UsageError, match=r"no column 'c' .* Title, body, b, a"):
        sb.run(nn.Identity(), sb.Columns(file, "c"))
    with pytest.raises(sb.UsageError, match="no columns"):
        sb.run(nn.Identity(), sb.Columns(tmp_path, "a"))


@pytest.mark.parametrize("verb", ["audit", "compare", "search", "locate", "harden", "scan", "record"])
def test_every_command_takes_columns(command, tmp_path, verb):
    written(tmp_path, "x.csv", "a,b\n1,2")
    on = ["--on", "eager", *(["-o", "a.run"] if verb == "record" else ["--on", "eager"])]
    code, _, error = command(verb, "torch.nn:Identity", "x.csv", *on, "--column", "c")
    assert code == 2 and "no column 'c'" in error


@pytest.mark.parametrize("inputs", [(["a b", "c"],), ("a b", "c"), {"text": "a b", "more": "c"}])
def test_text_for_a_model_without_a_tokenizer_is_one_call(inputs):
    def lengths(text, more=None):
        return torch.tensor([len(part) for part in (text if more is None else (text, more))]) / 2

    assert sb.run(lengths, inputs).tolist() == [1.5, 0.5]
    assert sb.compare(lengths, inputs, ["eager", "eager"]).verdict == "identical"


def test_a_row_of_measurements_with_a_name_is_no_header(tmp_path):
    file = written(tmp_path, "iris.csv", "5.1,3.5,1.4,setosa\n4.9,3.0,1.4,setosa\n")
    assert outputs(nn.Identity(), sb.Columns(file, "column 1", "column 2"))[:, 1].tolist() == [3.5, 3]
