import copy

import onnx
import pytest
import quantised_mistakes as mistakes
import torch
from onnx import numpy_helper
from quantised_files import Convolutional, Textual, exported, quantised, subject

import samebits as sb
from samebits.quantisation.layers import QuantisedLayer
from samebits.quantisation.matching import match_layers
from samebits.quantisation.tracing import trace_layers
from samebits.quantisation.weight_checks import judge_layer

CONV, LINEAR = "/block/block.0/Conv", "/down/MatMul"


def _compared(module, x, file):
    return sb.compare(module, x, on=["eager", f"onnxruntime:file={file}"])


def _made(tmp_path, kind, way, change=None, calibration=lambda x: x, **settings):
    """The model, its inputs, and a quantised file of the model after `change`."""
    module, x = subject(kind)
    source = copy.deepcopy(module)
    with torch.no_grad():
        source = (change and change(source)) or source
    return module, x, quantised(exported(source, x, tmp_path / "float.onnx"), way, calibration(x), **settings)


def _soundness(result):
    return result.sides[1].questions["soundness"]


@pytest.mark.parametrize(
    ("kind", "way", "settings"),
    [
        (Convolutional, "QDQ", {}),
        (Convolutional, "QDQ", {"per_channel": True, "reduce_range": True}),
        (Convolutional, "QDQ", {"extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}}),
        (Convolutional, "QOperator", {}),
        (Convolutional, "dynamic", {}),
        (Textual, "QDQ", {}),
        (Textual, "QOperator", {}),
        (Textual, "dynamic", {"per_channel": True, "reduce_range": True}),
        (Textual, "nbits", {"op_types_to_quantize": ("MatMul", "Gather")}),
        (Textual, "nbits", {"is_symmetric": True, "bits": 8}),
    ],
)
def test_an_honest_file_is_sound(kind, way, settings, tmp_path):
    result = _compared(*_made(tmp_path, kind, way, **settings))
    assert _soundness(result).status == "answered", _soundness(result)


@pytest.mark.parametrize("way", ["QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["down.bias", "norm.bias"])
def test_a_tensor_of_zeros_is_not_taken_for_a_rounded_one(way, name, tmp_path):
    def zeroed(module):
        module.get_parameter(name).zero_()

    assert _soundness(_compared(*_made(tmp_path, Textual, way, zeroed))).status == "failed"


@pytest.mark.parametrize(
    ("kind", "way", "mistake", "cause"),
    [
        (Convolutional, "QDQ", mistakes.scales, "weights"),
        (Convolutional, "QDQ", mistakes.one_scale, "weights"),
        (Convolutional, "QDQ", mistakes.shifted_scales, "weights"),
        (Convolutional, "QDQ", mistakes.no_bias, "weights"),
        (Convolutional, "QDQ", mistakes.narrow_output, "calibration"),
        (Convolutional, "QOperator", mistakes.small_scales, "weights"),
        (Convolutional, "QOperator", mistakes.zero_bias, "weights"),
        (Textual, "dynamic", mistakes.zero_point, "weights"),
        (Textual, "dynamic", mistakes.no_bias, "weights"),
        (Textual, "dynamic", mistakes.negated, "weights"),
        (Textual, "dynamic", mistakes.other_layout, "weights"),
        (Textual, "dynamic", mistakes.other_signedness, "weights"),
        (Textual, "nbits", mistakes.swapped_halves, "weights"),
        (Textual, "nbits", mistakes.one_scale, "weights"),
        (Textual, "nbits", mistakes.scales, "weights"),
        (Textual, "nbits", mistakes.shifted_scales, "weights"),
        (Textual, "nbits", mistakes.zero_point, "weights"),
    ],
)
def test_a_mistake_is_traced_to_its_layer(kind, way, mistake, cause, tmp_path):
    module, x, file = _made(tmp_path, kind, way, **({"per_channel": True} if way == "QDQ" else {}))
    name = CONV if kind is Convolutional else LINEAR
    result = _compared(module, x, mistakes.planted(file, name, mistake))
    assert result.verdict == "fault"
    assert [(found.name, name in found.where) for found in result.causes] == [(cause, True)]


@pytest.mark.parametrize("unnormalised", [lambda x: x.sigmoid(), lambda x: 255 * x.sigmoid()])
def test_calibration_on_other_data_is_found_at_the_input(unnormalised, tmp_path):
    first = _compared(*_made(tmp_path, Convolutional, "QDQ", calibration=unnormalised)).causes[0]
    assert (first.name, first.where) == ("calibration", "the input x to /stem/stem.0/Conv (stem.0)")


def _smoothed(module):
    factors = torch.rand(64).mul(3).exp2()
    module.norm.weight /= factors
    module.norm.bias /= factors
    module.up.weight *= factors


def _half_smoothed(module):
    module.up.weight *= torch.rand(64).mul(3).exp2()


@pytest.mark.parametrize("way", ["QDQ", "dynamic", "nbits"])
def test_moved_factors_are_sound_only_if_a_neighbour_undoes_them(way, tmp_path):
    assert _soundness(_compared(*_made(tmp_path, Textual, way, _smoothed))).status == "answered"
    (cause,) = _compared(*_made(tmp_path, Textual, way, _half_smoothed)).causes
    assert cause.where == "/up/MatMul (up)"


def test_a_wrong_scale_beside_moved_factors_is_found(tmp_path):
    module, x, file = _made(tmp_path, Textual, "nbits", _smoothed)
    (cause,) = _compared(module, x, mistakes.planted(file, LINEAR, mistakes.scales)).causes
    assert cause.where == "/down/MatMul (down)"


@pytest.mark.parametrize("way", ["QDQ", "nbits"])
def test_a_wrong_float_part_is_a_fault(way, tmp_path):
    def other_norm(module):
        module.norm.weight *= 1.2

    def no_activation(module):
        module.forward = lambda x: module.head((x := module.table(x)) + module.down(module.up(module.norm(x))))

    (cause,) = _compared(*_made(tmp_path, Textual, way, other_norm)).causes
    assert "norm.weight" in cause.where
    result = _compared(*_made(tmp_path, Textual, way, no_activation))
    assert (result.verdict, result.causes) == ("fault", [])
    assert "wrong input is /down/MatMul" in result.faults[0].message


def test_levels_read_with_another_scale_are_a_fault(tmp_path):
    module, x, file = _made(tmp_path, Convolutional, "QDQ")
    layer = mistakes.Layer(file, CONV)
    restoring = layer.next_node(layer.node, ("DequantizeLinear",))
    scale = numpy_helper.to_array(layer.stored[restoring.input[1]])
    layer.model.graph.initializer.append(numpy_helper.from_array(scale * 1.25, "other"))
    restoring.input[1] = "other"
    onnx.save(layer.model, file)
    (cause,) = _compared(module, x, file).causes
    assert cause.name == "calibration" and CONV in cause.where


def test_a_layer_that_the_model_lacks_is_not_cleared(tmp_path):
    def one_more(module):
        module.head = torch.nn.Sequential(module.head, torch.nn.Linear(32, 32))
        module.head[1].weight.copy_(torch.eye(32)), module.head[1].bias.zero_()

    result = _compared(*_made(tmp_path, Textual, "dynamic", one_more))
    assert result.verdict == "inconclusive" and "/head/head.1/MatMul" in result.sides[1].doubt


def test_errors_that_cancel_as_gptq_makes_them_are_sound():
    torch.manual_seed(0)
    module, x = (
        torch.nn.Linear(128, 64, bias=False),
        torch.randn(512, 24) @ torch.randn(24, 128) + torch.randn(512, 128) / 4,
    )
    source = module.weight.detach()
    step, weight = source.abs().amax(1, keepdim=True) / 7, source.clone()
    hessian = x.T @ x
    spread = torch.linalg.cholesky((hessian + 0.01 * hessian.diag().mean() * torch.eye(128)).inverse(), upper=True)
    for column in range(128):
        rounded = (weight[:, column] / step[:, 0]).round().clamp(-8, 7) * step[:, 0]
        weight -= torch.outer((weight[:, column] - rounded) / spread[column, column], spread[column])

    def flaw(values):
        layers = [QuantisedLayer("layer", "linear", "int4", values, step)]
        return judge_layer(match_layers(layers, trace_layers(module, sb.Call((x,)))[0]).matches[0])

    assert ((weight - source) / step).abs().max() > 1 and flaw(weight) is None
    assert flaw(weight + step) and flaw(source + (weight - source)[:, torch.randperm(128)] * 2)


def test_weights_that_changed_places_are_traced_by_the_nodes_names(tmp_path):
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(6))), torch.randn(16, 16)
    other = copy.deepcopy(module)
    other[1].weight, other[2].weight = other[2].weight, other[1].weight
    result = _compared(module, x, quantised(exported(other, x, tmp_path / "float.onnx"), "dynamic"))
    assert [cause.where for cause in result.causes] == ["/1/MatMul (1)", "/2/MatMul (2)"]


def test_a_zero_point_that_undoes_a_relu_is_traced(tmp_path):
    def raised(layer):
        layer.change(layer.next_node(layer.node, ("QuantizeLinear",)).input[2], lambda zero: zero + 30)

    module, x, file = _made(tmp_path, Convolutional, "QDQ")
    first = _compared(module, x, mistakes.planted(file, "/stem/stem.0/Conv", raised)).causes[0]
    assert first.name == "calibration" and "/stem/stem.0/Conv" in first.where


def test_a_quantised_mask_is_named(tmp_path):
    class Masked(torch.nn.Linear):
        def forward(self, x):
            mask = torch.zeros_like(x).masked_fill(x > 1, -3e38)
            return (super().forward(x) + mask).softmax(-1)

    torch.manual_seed(0)
    module, x = Masked(32, 32), torch.randn(32, 32)
    first = _compared(module, x, quantised(exported(module, x, tmp_path / "float.onnx"), "QDQ", x)).causes[0]
    assert first.name == "calibration" and "mask" in first.fix


def test_a_format_that_is_not_known_is_named(tmp_path):
    result = _compared(*_made(tmp_path, Textual, "nbits", bits=2))
    assert result.verdict == "inconclusive" and "int2" in result.sides[1].doubt


class _Encoder(torch.nn.Module):
    """What ONNX Runtime's EmbedLayerNormalization and Attention compute."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(50, 32), torch.nn.Embedding(6, 32)
        self.norm, self.heads = torch.nn.LayerNorm(32), torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = self.norm(self.words(x) + self.places(torch.arange(6)))
        return torch.nn.functional.scaled_dot_product_attention(*(head(x) for head in self.heads))


def test_fused_attention_and_embeddings_are_judged_in_parts(tmp_path):
    torch.manual_seed(0)
    module, x, helper = _Encoder(), torch.randint(50, (32, 6), dtype=torch.int32), onnx.helper
    tensors = {"words": module.words.weight, "places": module.places.weight} | dict(module.norm.named_parameters())
    tensors["all"] = torch.cat([head.weight for head in module.heads]).T
    tensors["biases"] = torch.cat([head.bias for head in module.heads])
    fused = {"domain": "com.microsoft"}
    embedding = ["x", "", "words", "places", "", "weight", "bias"]
    nodes = [
        helper.make_node("EmbedLayerNormalization", embedding, ["states", "mask"], "embed", epsilon=1e-5, **fused),
        helper.make_node("Attention", ["states", "all", "biases"], ["y"], "attend", num_heads=1, **fused),
    ]
    ports = [helper.make_tensor_value_info("x", 6, ["n", 6])], [helper.make_tensor_value_info("y", 1, ["n", 6, 32])]
    stored = [numpy_helper.from_array(values.detach().numpy(), name) for name, values in tensors.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "graph", *ports, stored), opset_imports=opsets, ir_version=8)
    onnx.save(model, tmp_path / "float.onnx")
    file = quantised(tmp_path / "float.onnx", "dynamic", op_types_to_quantize=["Attention", "EmbedLayerNormalization"])
    assert _soundness(_compared(module, x, file)).detail.startswith("Its 5 quantised layers")
    module.heads[1].weight.data *= 0.8
    assert [cause.where for cause in _compared(module, x, file).causes] == ["attend (heads.1)"]
