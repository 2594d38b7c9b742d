"""Trained models with real inputs. DATA holds imagenet/, cifar10/ and tasks/; Fashion-MNIST is Debian's package."""

from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

import samebits as sb
from samebits import demo
from samebits.defences.examples import Example, read_examples
from samebits.execution.starting import open_testbed
from samebits.inputs import idx
from samebits.studies.subjects import EFFICIENTNET, cifar_network

SOURCES = {
    "resnet": ("timm:resnet18.a1_in1k", "imagenet"),
    "efficientnet": (EFFICIENTNET, "imagenet"),
    "vit": ("hf:google/vit-base-patch16-224", "imagenet"),
    "distilbert": ("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", "tasks/sentiment.test.jsonl"),
    "smollm2": ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "tasks/sentiment.test.jsonl"),
}


def fashion():
    return idx.fashion_mnist(Path("/usr/share/datasets/fashion-mnist"), False)


def load(name, dtype="float"):
    model = sb.load_model(SOURCES[name][0])
    return replace(model, module=getattr(model.module, dtype)())


def with_examples(name, data, cifar_weights=None, limit=None):
    if name == "fashion":
        images, labels = (each[:limit] for each in fashion())
        return demo.classifier(), [Example(each) for each in sb.Call(images / 255, labels=labels).split(16)]
    if name == "cifar":
        model, inputs = sb.load_model(cifar_network().eval()), "cifar10/test.parquet"
        model.module.load_state_dict(load_file(cifar_weights))
    else:
        model, inputs = load(name), SOURCES[name][1]
    with open_testbed(model, "eager", at_least=1) as testbed:
        return model, list(read_examples(testbed, Path(data, inputs), limit))
