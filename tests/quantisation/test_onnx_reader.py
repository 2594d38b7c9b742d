import pytest
import torch
from quantised_files import Convolutional, Textual, exported, quantised, subject

from samebits.backends.backend import Backend
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.models.onnx_graph.module import load_onnx
from samebits.quantisation.matching import match_layers, run_twin
from samebits.quantisation.readers import open_quantised
from samebits.quantisation.tracing import trace_layers

WAYS = [
    (Convolutional, "QDQ", {"per_channel": True}),
    (Convolutional, "QOperator", {}),
    (Convolutional, "dynamic", {}),
    (Textual, "QDQ", {}),
    (Textual, "QOperator", {}),
    (Textual, "dynamic", {}),
    (Textual, "nbits", {"op_types_to_quantize": ("MatMul", "Gather")}),
]


def _opened(file, model, call):
    found = open_quantised(Backend.parse(f"onnxruntime:file={file}"), model)
    return found, match_layers(found.layers, trace_layers(model.module, call)[0])


@pytest.mark.parametrize(("kind", "way", "settings"), WAYS)
def test_layers_are_read_matched_and_put_back_as_the_recipe_would(kind, way, settings, tmp_path):
    module, x = subject(kind)
    source, call, model = exported(module, x, tmp_path / "float.onnx"), Call((x,)), Model(module, "model")
    file = quantised(source, way, x, **settings)
    found, matching = _opened(file, model, call)
    names = ["stem.0", "block.0", "head"] if kind is Convolutional else ["table", "up", "down", "head"]
    assert [match.source.name for match in matching.matches] == names
    assert not matching.unmatched and not found.unread
    assert all(((m.layer.weight - m.weight).abs() <= 1.01 * m.layer.step).all() for m in matching.matches)
    assert len(_opened(file, load_onnx(str(source)), call)[1].matches) == len(names)

    def run(backend):
        return LocalExecutor(Backend.parse(backend), model, call).run(call)

    with torch.no_grad():
        lost = (run(found.backend) - module(x)).norm()
        assert 0.3 < (run_twin(module, call, matching.matches) - module(x)).norm() / lost < 3
    kept = matching.matches[1:2]
    recipe = eval(f"dict({found.recipe([match.layer.name for match in kept])})")
    redone = run(f"onnxruntime:without=WeightBiasQuantization,file={quantised(source, way, x, **settings, **recipe)}")
    assert (run(found.with_float(kept, tmp_path)) - redone).norm() < 0.3 * lost


def test_a_float_file_is_not_opened(tmp_path):
    module, x = subject(Textual)
    backend = Backend.parse(f"onnxruntime:file={exported(module, x, tmp_path / 'float.onnx')}")
    assert open_quantised(backend, Model(module, "model")) is None


def test_the_projections_of_multihead_attention_are_layers():
    block = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    layers, _ = trace_layers(block, Call((torch.randn(2, 3, 16),)))
    assert [layer.name for layer in layers] == ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
