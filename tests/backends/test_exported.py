import subprocess
import sys

import onnx
import pytest
import torch
from helpers import faults
from torch import nn

import samebits as sb
from samebits.backends.openvino import lowered_precision

RUNTIMES = ["onnxruntime:", "openvino:dtype=f32,"]


def export(model, example, file, **options):
    torch.onnx.export(model, (example,), dynamo=True, verbose=False, **options).save(file, external_data=True)
    return file


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_users_own_file_is_run_as_it_is(runtime, mlp, x, tmp_path):
    backend = f"{runtime}file={export(mlp, x[:3], tmp_path / 'a,b.onnx')}"
    assert sb.compare(mlp, x, ["eager", backend]).ok
    mlp[2].bias.data += 1
    assert faults(sb.compare(mlp, x, ["eager", backend])) == [(backend, "values")]


def test_a_half_precision_file_is_a_fault_until_it_is_declared(mlp, x, tmp_path):
    file = export(mlp.half(), x.half(), tmp_path / "half.onnx")
    result = sb.compare(mlp.float(), x, ["eager", f"onnxruntime:file={file}"])
    assert "float16 in place of float32" in str(result)
    assert sb.compare(mlp, x, ["eager", f"onnxruntime:file={file},dtype=f16"]).verdict == "rounding"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_weights_outside_the_models_folder_are_refused(runtime, mlp, x, tmp_path):
    model = onnx.load(export(mlp, x, tmp_path / "model.onnx"), load_external_data=False)
    for entry in (
        each for tensor in model.graph.initializer for each in tensor.external_data if each.key == "location"
    ):
        entry.value = f"../{entry.value}"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(sb.UsageError, match="inside the model's folder"):
        sb.run(mlp, x, f"{runtime}file={tmp_path / 'inner/model.onnx'}")


def test_a_file_that_is_not_onnx_is_refused(mlp, x):
    with pytest.raises(sb.UsageError, match="export it again"):
        sb.run(mlp, x, f"onnxruntime:file={__file__}")


def test_many_shapes_take_two_exports(mlp, x):
    result = sb.compare(mlp, [x[:rows] for rows in (8, 5, 3, 1, 7)], ["eager", "onnxruntime"])
    assert (result.ok, result.sides[1].evidence.work) == (True, "6 calls to 2 exported graphs")


def test_a_lost_write_to_an_input_is_noted(x):
    result = sb.compare(nn.ReLU(inplace=True), x, ["eager", "onnxruntime"])
    assert result.ok
    assert "writes to its inputs" in str(result)


def test_openvino_names_the_precision_that_it_lowered_to():
    message = lowered_precision(torch.bfloat16, torch.float32)
    assert all(words in message for words in ("bfloat16 in place of float32", "dtype=f32", "dtype=bf16"))
    assert lowered_precision(torch.float32, torch.bfloat16) is None


def test_openvino_in_float32_is_a_fault_for_a_float64_model(x):
    assert "in place of float64" in str(sb.compare(torch.sin, x.double(), ["eager", "openvino"]))


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs a CPU with bfloat16")
def test_plain_openvino_on_a_cpu_with_bfloat16(mlp, x):
    assert "bfloat16 in place of float32" in str(sb.compare(mlp, x, ["eager", "openvino"]))
    assert sb.compare(mlp, x, ["eager", "openvino:dtype=bf16"]).verdict == "rounding"
    # With AVX-512, two libraries can give a short product the same bits.
    raised = sb.compare(mlp, x, ["eager", "openvino:dtype=f32"])
    assert (raised.ok, raised.sides[1].evidence.precision) == (True, "float32")


def test_neither_runtime_starts_its_telemetry():
    program = (
        "import os, sys, torch, samebits as sb\n"
        "del os.environ['ORT_DISABLE_TELEMETRY']\n"
        "for on in 'openvino', 'onnxruntime': sb.run(torch.nn.ReLU(), torch.ones(2, 2), on)\n"
        "print([name for name, each in sys.modules.items() if each and name.startswith('openvino_telemetry')])\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split() == ["[]", "1"]


def test_a_provider_that_takes_no_node_has_not_run(mlp, x, tmp_path):
    # CPU builds have this provider, which takes none of the standard operators.
    result = sb.compare(mlp, x, ["eager", f"onnxruntime:provider=Azure,file={export(mlp, x, tmp_path / 'a.onnx')}"])
    assert (result.verdict, "AzureExecutionProvider" in str(result)) == ("inconclusive", True)


def test_an_optimiser_that_onnx_runtime_would_ignore_is_refused(mlp, x):
    with pytest.raises(sb.UsageError, match=r"no optimiser 'ConstantFold'.*did you mean ConstantFolding"):
        sb.compare(mlp, x, ["eager", "onnxruntime:without=EliminateIdentity+ConstantFold"])
    # This one is in its log, but runs whatever it is told.
    with pytest.raises(sb.UsageError, match="no optimiser 'MemcpyTransformer'"):
        sb.run(mlp, x, "onnxruntime:without=MemcpyTransformer")
    assert sb.compare(mlp, x, ["eager", "onnxruntime:without=EliminateIdentity+ConstantFolding"]).ok


def test_tf32_cannot_widen_what_counts_as_rounding_on_a_cpu(mlp, x):
    with pytest.raises(sb.UsageError, match="only on the CUDA provider"):
        sb.compare(mlp, x, ["eager", "onnxruntime:tf32=on"])
