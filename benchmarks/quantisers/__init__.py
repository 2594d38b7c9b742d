"""The cases of benchmarks/quantisation.py. Each file here has a list `CASES`, for one tool."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

import samebits as sb
from samebits.execution.starting import open_testbed

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))


@dataclass(frozen=True)
class Case:
    subject: str
    name: str
    build: Callable
    """From the `Subject` to the backend."""
    layer: str | None = None
    """Where a mistake was planted, as a cause's `where` must hold it. None for an honest case."""

    @property
    def title(self):
        return f"{self.subject} {self.name}"


class _Tensors(torch.nn.Module):
    def __init__(self, inner, output, **settings):
        super().__init__()
        self.inner, self.output, self.settings = inner, output, settings

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, **self.settings)[self.output]


@dataclass
class Subject:
    name: str
    source: str
    inputs: Path
    folder: Path

    @cached_property
    def model(self):
        model = sb.load_model(self.source)
        model.module.float()
        return model

    @cached_property
    def calibration(self):
        """Sixteen samples that the comparison does not see, one to a feed."""
        if not self.model.text:
            with open_testbed(self.model, "eager", at_least=1) as testbed:
                images = torch.cat([call.args[0] for call in testbed.calls(self.inputs, 32)[0]])
            return [{"x": image[None]} for image in images[16:]]
        with self.inputs.open() as file:
            texts = [json.loads(line)["prompt"] for line in list(file)[16:32]]
        encoded = (self.model.text.tokenizer(text, return_tensors="pt") for text in texts)
        return [{name: tensors[name] for name in ("input_ids", "attention_mask")} for tensors in encoded]

    @cached_property
    def onnx(self):
        """The float export."""
        if (file := self.folder / f"{self.name}.onnx").exists():
            return file
        feed, module, axes = self.calibration[0], self.model.module, {0: "batch"}
        output = "last_hidden_state" if self.name == "minilm" else "logits"
        if self.model.text:
            module = _Tensors(module, output, **({"use_cache": False} if self.name == "smollm2" else {})).eval()
            axes = {0: "batch", 1: "tokens"}
        names = {"input_names": list(feed), "output_names": [output], "dynamic_axes": dict.fromkeys(feed, axes)}
        torch.onnx.export(module, tuple(feed.values()), file, dynamo=False, opset_version=17, **names)
        return file
