"""Do the five layers that `locate` keeps in float recover as much as the best five?

    python benchmarks/keep_in_float.py resnet IMAGES FOLDER
    python benchmarks/keep_in_float.py minilm TEXTS.jsonl FOLDER

The model is quantised to int8 by ONNX Runtime's `quantize_static`, with its files in FOLDER. The best five come from
one run for each layer. Each set is then scored by quantising again with `nodes_to_exclude`. Times are CPU seconds.
"""

import sys
import tempfile
import time
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug as debug

import samebits as sb
from samebits.defences.examples import plainly, read_examples, scores_of
from samebits.diagnosis.choosing import Inputs
from samebits.diagnosis.keeping import QuantisedSide
from samebits.execution.starting import open_testbed
from samebits.quantisation.matching import match_layers
from samebits.quantisation.readers import open_quantised
from samebits.quantisation.tracing import trace_layers
from samebits.tasks.driving import Decoding

MODELS = {"resnet": "timm:resnet18.a1_in1k", "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2"}
SAMPLES, CALIBRATION, KEPT = 128, 16, 5


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


class Encoder(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(model, examples, file):
    """Write the float file, and give the calibration inputs for it, a sample at a time."""
    if model.text:
        texts = [encoded.prompt.text for example in examples for encoded in example.prompts][:: SAMPLES // CALIBRATION]
        encoded = (model.text.tokenizer(text, return_tensors="pt") for text in texts)
        feeds = [{name: tensors[name] for name in ("input_ids", "attention_mask")} for tensors in encoded]
        module, output, axes = Encoder(model.module).eval(), "last_hidden_state", {0: "batch", 1: "tokens"}
    else:
        images = torch.cat([example.call.args[0] for example in examples])[:: SAMPLES // CALIBRATION]
        feeds, module, output, axes = [{"x": image[None]} for image in images], model.module, "logits", {0: "batch"}
    if not file.exists():
        names = {"input_names": list(feeds[0]), "output_names": [output]}
        axes = dict.fromkeys([*feeds[0], output], axes)
        torch.onnx.export(module, tuple(feeds[0].values()), file, dynamo=False, dynamic_axes=axes, **names)
    return [{name: tensor.numpy() for name, tensor in feed.items()} for feed in feeds]


def quantise(source, feeds, is_text, excluded=()):
    """Unsigned weights, since signed ones saturate on CPUs without VNNI."""
    file = source.with_suffix(".kept.onnx" if excluded else ".int8.onnx")
    if excluded or not file.exists():
        operators = {"op_types_to_quantize": ["MatMul"], "extra_options": {"MatMulConstBOnly": True}} if is_text else {}
        kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, file, Feeds(feeds), nodes_to_exclude=list(excluded), **kinds, **operators)
    return file


def worst_sqnr(source, file, feeds, names):
    """The five layers with the worst SQNR, by each of the debugger's three figures."""
    activations = []
    for path in (file, source):
        debug.modify_model_output_intermediate_tensors(path, watched := path.with_suffix(".watched.onnx"))
        activations.append(debug.collect_activations(str(watched), Feeds(feeds)))
    errors = debug.compute_activation_error(debug.create_activation_matching(*activations))
    weights = debug.compute_weight_error(debug.create_weight_matching(str(source), str(file)))
    # The quantiser folds a ReLU into the layer before it, so the layer's output is named as it is in the int8 file.
    outputs = {node.name: node.output[0] for node in onnx.load(file).graph.node}
    nodes = [node for node in onnx.load(source).graph.node if node.name in names]
    figures = {"weights": {node.name: weights[node.input[1]] for node in nodes}}
    for figure in ("qdq_err", "xmodel_err"):
        found = {name: errors.get(outputs[name].removesuffix("_QuantizeLinear_Input"), {}) for name in names}
        figures[figure] = {name: values[figure] for name, values in found.items() if figure in values}
    return {f"SQNR, {figure}": sorted(sqnr, key=sqnr.get)[:KEPT] for figure, sqnr in figures.items()}


def main(name, inputs, folder):
    model, source = sb.load_model(MODELS[name]), Path(folder, f"{name}.onnx")
    with open_testbed(model, "eager", at_least=1) as testbed, torch.no_grad():
        examples = list(read_examples(testbed, Path(inputs), SAMPLES))
        calls = [example.call for example in examples]
        expected = [scores_of(plainly(model.module, call)) for call in calls]
        feeds = export(model, examples, source)
        file = quantise(source, feeds, bool(model.text))

        def on(file):
            # That optimiser would quantise the excluded convolutions again.
            return sb.Backend.parse(f"onnxruntime:file={file},threads=1,without=WeightBiasQuantization")

        def damage(backend):
            side = testbed.open(backend, calls[0])
            pairs = zip(calls, expected, strict=True)
            return sum(float((scores_of(side.run(call)) - right).square().sum()) for call, right in pairs)

        quantised = open_quantised(on(file), model)
        matches = match_layers(quantised.layers, trace_layers(model.module, calls[0])[0]).matches
        whole, left, start = damage(on(file)), {}, time.process_time()
        for match in matches:
            with tempfile.TemporaryDirectory() as scratch:
                left[match.layer.name] = damage(quantised.with_float([match], Path(scratch)))
        seconds = {"best": time.process_time() - start}
        chosen = {"best": sorted(left, key=left.get)[:KEPT]}
        print({layer: round(1 - value / whole, 3) for layer, value in left.items()}, seconds, flush=True)

        start = time.process_time()
        chosen |= worst_sqnr(source, file, feeds, left)
        seconds |= dict.fromkeys(chosen.keys() - {"best"}, time.process_time() - start)

        recovered = {}

        def report(method):
            if (layers := frozenset(chosen[method])) not in recovered:
                recovered[layers] = 1 - damage(on(quantise(source, feeds, bool(model.text), layers))) / whole
            gain, best = recovered[layers], recovered[frozenset(chosen["best"])]
            print(
                f"{method}: recovers {gain:.1%} of the damage, {gain / best:.0%} of the best five's, in "
                f"{seconds[method]:.1f} s, {seconds[method] / seconds['best']:.2f} of their search's: {chosen[method]}",
                flush=True,
            )

        start, given = time.process_time(), Inputs(testbed, inputs, SAMPLES, "auto", Decoding())
        ranked = QuantisedSide(on(file), testbed.backends[0], model, given, lambda: None).damage()
        seconds["samebits"] = time.process_time() - start
        chosen["samebits"] = [layer.name for layer in sorted(ranked, key=lambda layer: -layer.share)[:KEPT]]
        for method in chosen:
            report(method)

    marks, on_both = [], ["eager", on(file)]
    found = sb.locate(
        model, inputs, on_both, limit=SAMPLES, keep=KEPT, on_verdict=lambda _: marks.append(time.process_time())
    )
    print(found, f"With its verification, locate took {time.process_time() - marks[0]:.1f} s after the verdict.")


if __name__ == "__main__":
    main(*sys.argv[1:])
