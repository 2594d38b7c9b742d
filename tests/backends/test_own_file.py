"""The user's own file: how its inputs and outputs meet the model's, and what a runtime cannot load."""

import onnx.parser
import pytest
import torch
from helpers import faults

import samebits as sb

RUNTIMES = ["onnxruntime:", "openvino:dtype=f32,"]
ORT = RUNTIMES[0]


@pytest.fixture
def graph(tmp_path):
    def save(text, runtime=ORT):
        header = '<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1, "acme" : 1]>'
        onnx.save(onnx.parser.parse_model(f"{header} g {text}"), tmp_path / "model.onnx")
        return f"{runtime}file={tmp_path / 'model.onnx'}"

    return save


def run(model, call, backend):
    """The output, and the notes as one text."""
    parsed = sb.Backend.parse(backend)
    runner = parsed.runner(sb.load_model(model).module, parsed.options, torch.float32)
    return runner.forward(call if isinstance(call, sb.Call) else sb.Call(call)), " ".join(runner.evidence().notes)


def spans(x):
    return {"span": {"start": -x, "end": x.abs()}, "pooled": x.relu()}


X = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, -6.0]])
IDS = torch.tensor([[3, 4, 5], [6, 7, 8]])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_outputs_are_matched_by_name_in_any_order(graph, runtime):
    ports = "(float[2,3] x) => (float[2,3] pooled, float[2,3] end, float[2,3] start)"
    right = graph(ports + "{pooled = Relu(x) end = Abs(x) start = Neg(x)}", runtime)
    assert sb.compare(spans, X, ["eager", right]).verdict == "identical"
    in_the_models_order = graph(ports + "{pooled = Neg(x) end = Abs(x) start = Relu(x)}", runtime)
    assert faults(sb.compare(spans, X, ["eager", in_the_models_order])) == [(in_the_models_order, "values")]


def test_outputs_without_a_partner_are_noted_and_the_rest_keep_the_models_paths(graph):
    ports = "(float[2,3] x) => (float[2,3] end, float[2,3] start, bool[2,3] extra)"
    output, notes = run(spans, X, graph(ports + "{end = Abs(x) start = Neg(x) extra = IsNaN(x)}"))
    assert {path: values.tolist() for path, values in output.items()} == {
        "span.start": (-X).tolist(),
        "span.end": X.abs().tolist(),
    }
    assert ("the model's pooled" in notes, "the file's extra" in notes) == (True, True)


def test_outputs_go_by_order_only_if_no_name_matches(graph):
    backend = graph("(float[2,3] x) => (float[2,3] c, float[2,3] b, float[2,3] a) {c = Neg(x) b = Abs(x) a = Relu(x)}")
    assert sb.compare(spans, X, ["eager", backend]).verdict == "identical"
    output, notes = run(spans, X, graph("(float[2,3] x) => (float[2,3] y) {y = Neg(x)}"))
    assert (list(output), "span.end, pooled" in notes) == (["span.start"], True)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_inputs_that_a_tokenizer_makes_are_supplied(graph, runtime):
    backend = graph(
        "(int64[n,t] token_type_ids, int64[n,t] position_ids, int64[n,t] attention_mask, int64[n,t] input_ids)"
        "=> (int64[n,t] y) {a = Mul(input_ids, attention_mask) b = Add(a, token_type_ids) y = Add(b, position_ids)}",
        runtime,
    )
    output, notes = run(lambda input_ids: input_ids, IDS, backend)
    assert output.tolist() == (IDS + torch.arange(3)).tolist()
    assert all(f"takes {name}" in notes for name in ("token_type_ids", "position_ids", "attention_mask"))


def test_a_pixel_mask_has_the_pictures_size(graph):
    backend = graph("(float[n,3,h,w] pixel_values, int64[n,h,w] pixel_mask) => (int64[n,h,w] y) {y = Abs(pixel_mask)}")
    output, _ = run(lambda pixel_values: pixel_values, torch.zeros(2, 3, 4, 5), backend)
    assert torch.equal(output, torch.ones(2, 4, 5, dtype=torch.int64))


def test_a_mask_under_another_name_is_used_and_not_supplied(graph):
    backend = graph(
        "(int64[n,t] input_ids, int64[n,t] token_type_ids, int64[n,t] attention_mask) => (int64[n,t] y)"
        "{a = Mul(input_ids, attention_mask) y = Add(a, token_type_ids)}"
    )
    output, _ = run(lambda ids, mask: ids * mask, sb.Call((IDS, IDS % 2)), backend)
    assert torch.equal(output, IDS * (IDS % 2))


def test_inputs_whose_names_match_are_not_reassigned_by_order(graph):
    backend = graph("(float[2,3] other, float[2,3] a) => (float[2,3] y) {y = Sub(a, other)}")
    assert sb.compare(lambda a, b: a - b, (X, X.abs()), ["eager", backend]).verdict == "identical"


def test_a_tensor_that_the_file_does_not_take_is_noted_and_one_that_it_lacks_is_refused(graph):
    _, notes = run(lambda x, mask: x, sb.Call((X, X)), graph("(float[2,3] x) => (float[2,3] y) {y = Neg(x)}"))
    assert "does not take mask" in notes
    with pytest.raises(sb.UsageError, match="takes x, scale, but the call has x"):
        run(lambda x: x, X, graph("(float[2,3] x, float[2,3] scale) => (float[2,3] y) {y = Mul(x, scale)}"))


@pytest.mark.parametrize(
    ("shape", "inputs", "untested"),
    [
        ("n,t", [X, X], "(x always had 2 on axis 0, 3 on axis 1)"),
        ("n,t", [X, X[:1]], "(x always had 3 on axis 1)"),
        ("n,t", [X, X[:, :2]], None),
        ("n,3", [X, X[:1]], None),
        ("2,3", [X], None),
    ],
)
def test_open_axes_that_never_varied_are_said_to_be_untested(graph, shape, inputs, untested):
    backend = graph(f"(float[{shape}] x) => (float[{shape}] y) {{y = Neg(x)}}")
    notes = sb.compare(lambda x: -x, inputs, ["eager", backend]).sides[1].evidence.notes
    assert [untested in note for note in notes] == [True] if untested else notes == []


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_that_lacks_an_operator_names_it_and_leaves_the_others_to_be_compared(graph, runtime):
    backend = graph("(float[2,3] x) => (float[2,3] y) {y = acme.Frobnicate(x)}", runtime)
    result = sb.compare(lambda x: -x, X, ["eager", backend, "eager:batch=1"])
    assert (result.verdict, "Frobnicate" in result.sides[1].doubt) == ("inconclusive", True)
    assert "identical" in [pair.verdict for pair in result.pairs]


def test_zipmap_becomes_one_tensor_in_key_order(graph):
    zipped = 'y = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "c", "a"]>(x)'
    output, _ = run(lambda x: x, X, graph(f"(float[n,3] x) => (seq(map(string, float)) y) {{{zipped}}}"))
    assert torch.equal(output, X[:, [2, 0, 1]])


def test_a_sequence_becomes_its_tensors(graph):
    backend = graph("(float[n,3] x) => (seq(float[n,3]) y) {a = Neg(x) y = SequenceConstruct(x, a)}")
    assert sb.compare(lambda x: [x, -x], X, ["eager", backend]).verdict == "identical"
    assert faults(sb.compare(lambda x: [x, x], X, ["eager", backend])) == [(backend, "values")]


def test_string_outputs_are_equal_where_their_text_is(graph):
    labels = 'y = ai.onnx.ml.CategoryMapper<cats_int64s = [0, 1], cats_strings = ["cat", "dog"]>(x)'
    output, _ = run(lambda x: x, torch.tensor([0, 1, 0]), graph(f"(int64[n] x) => (string[n] y) {{{labels}}}"))
    assert (output == output[0]).tolist() == [True, False, True]
