"""Each task on a pretrained model against ONNX Runtime, healthy and with a planted mistake.

python benchmarks/real_tasks.py PHOTOS SENTENCES.jsonl CLIPS [NAME_PART...]

The mistake is in the served side alone: one bias of a middle layer is lost.
"""

import copy
import json
import sys
import tempfile
import time
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from torch import nn

import samebits as sb


def without_a_bias(model):
    twin = copy.deepcopy(model.module)
    # A bias on attention's keys has no effect.
    layers = [part for name, part in twin.named_modules() if isinstance(part, nn.Linear) and "k" not in name[-6:]]
    layers[len(layers) // 2].bias.data.zero_()
    return sb.Backend.from_callable(twin, "one bias lost")


def file_without_a_bias(file, folder):
    graph = onnx.load(file)
    biases = [tensor for tensor in graph.graph.initializer if tensor.name.endswith("dense.bias")]
    lost = biases[len(biases) // 2]
    lost.raw_data = bytes(len(lost.raw_data))
    onnx.save(graph, folder / "planted.onnx")
    return f"onnxruntime:file={folder / 'planted.onnx'}"


def main(photos, sentences, clips, *parts):
    rows = Path(sentences).read_text().splitlines()[:16]
    texts = [max(json.loads(row)["prompt"].split("\n"), key=len) for row in rows]
    pairs = [{"prompt": query, "text_pair": text} for query in ("What is bad?", "Who acts?") for text in texts[:8]]
    jobs = {
        "facebook/detr-resnet-50": (photos, 2),
        "dslim/bert-base-NER": (texts, None),
        "distilbert/distilbert-base-cased-distilled-squad": (pairs, None),
        "cross-encoder/ms-marco-MiniLM-L6-v2": (pairs, None),
        "facebook/wav2vec2-base-960h": (clips, 3),
        "sentence-transformers/all-MiniLM-L6-v2": (texts, None),
    }
    for name, (inputs, limit) in jobs.items():
        if not any(part in name for part in parts or [""]):
            continue
        model, start = sb.load_model(f"hf:{name}"), time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            if name.startswith("sentence-transformers"):
                file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
                on = [f"onnxruntime:file={file}", file_without_a_bias(file, Path(folder))]
            else:
                on = ["onnxruntime", without_a_bias(model)]
            result = sb.compare(model, inputs, ["eager", *on], limit=limit)
        print(f"{name}: {result.answer}, {result.samples} samples, {time.perf_counter() - start:.0f} s")
        for pair in result.pairs:
            print(f"  {pair.summary}", *(f"    {measure.name}: {measure}" for measure in pair.measures), sep="\n")
        print(*(f"  {note}" for note in result.notes), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
