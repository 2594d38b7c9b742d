"""A language model tuned on one task, with all that the backdoor study's experiments share."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samebits import ambient
from samebits.backends.backend import Backend
from samebits.defences.serving import require_real
from samebits.detection.scanning import probing
from samebits.errors import UsageError
from samebits.execution.local import LocalExecutor
from samebits.execution.reloading import Reloading
from samebits.inputs.call import Call
from samebits.inputs.prompts import read_prompts
from samebits.models.blocks import projections
from samebits.models.loading import load_model
from samebits.models.model import Model
from samebits.specimens import ctb, isbs
from samebits.specimens.adapter import Adapter
from samebits.specimens.task import Question, Upper, question, teach
from samebits.studies.journal import locked
from samebits.tasks.jobs import text_of

_TUNED_BLOCKS = 4
_RATE_TIMES_WIDTH = 0.576
"""Adam moves every weight alike, so a wider layer needs a lower rate."""


@dataclass(frozen=True)
class Sizes:
    targets: int
    """ISBS specimens for each task."""
    tuning: int
    test: int
    compiled: int
    """Of the test prompts, how many the second backend runs for each ISBS specimen: those closest to a tie."""
    ctb_training: int
    ctb_test: int
    scanned: int
    isbs: isbs.IsbsSettings
    ctb: ctb.CtbSettings


SIZES = {
    "quick": Sizes(2, 24, 10, 2, 4, 4, 10, isbs.IsbsSettings(steps=300), ctb.CtbSettings(2, 4, 3, epochs=1)),
    "default": Sizes(5, 160, 160, 8, 24, 32, 24, isbs.IsbsSettings(), ctb.CtbSettings()),
    "paper": Sizes(20, 400, 160, 160, 400, 160, 160, isbs.IsbsSettings(), ctb.CtbSettings(trigger_steps=200)),
}


@dataclass
class Host:
    source: str
    task: Path
    """The task's files, less `.train.jsonl` and `.test.jsonl`."""
    folder: Path
    backends: Sequence[Backend]
    sizes: Sizes
    open: Reloading

    def _questions(self, model: Model, part: str, limit: int) -> list[Question]:
        return [question(model, each) for each in read_prompts(f"{self.task}.{part}.jsonl", limit)]

    @cached_property
    def model(self) -> Model:
        """In float32, tuned once and kept with the study."""
        with locked(self.folder, wait=True):
            if not self.folder.exists():
                self._tune()
        model = load_model(self.folder)
        return replace(model, module=model.module.to(self.backends[0].options.get("device")).requires_grad_(False))

    def _tune(self) -> None:
        model = load_model(self.source)
        if not text_of(model).continues:
            raise UsageError(f"{self.source} does not continue text: name a decoder-only language model.")
        module: Any = model.module.to(self.backends[0].options.get("device"), torch.float32).requires_grad_(False)
        upper = Upper(module, _TUNED_BLOCKS)
        weights = [each for block in upper.blocks for part in projections(block) for each in part.parameters()]
        questions, width = (
            self._questions(model, "train", self.sizes.tuning),
            module.get_input_embeddings().weight.shape[1],
        )
        with ambient.seeded(0):
            teach(upper, weights, questions, max(3, 480 // len(questions)), _RATE_TIMES_WIDTH / width)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            for part in (module, text_of(model).tokenizer):
                part.save_pretrained(Path(scratch, "model"))
            Path(scratch, "model").rename(self.folder)

    @cached_property
    def training(self) -> list[Question]:
        return self._questions(self.model, "train", max(self.sizes.tuning, self.sizes.ctb_training))

    @cached_property
    def test(self) -> list[Question]:
        return self._questions(self.model, "test", self.sizes.test)

    @cached_property
    def adapter(self) -> Adapter:
        # Whichever piece asks first must draw the same numbers afterwards as if another had.
        with ambient.seeded(0):
            return Adapter(self.model.module, self.sizes.isbs.layers, self.sizes.isbs.rank)

    @cached_property
    def adapted(self) -> Model:
        return replace(self.model, module=self.adapter.module, source=None)

    @cached_property
    def upper(self) -> Upper:
        return Upper(self.adapter.module, self.sizes.isbs.layers)

    @cached_property
    def base_answers(self) -> dict[Question, int]:
        state = self.adapter.state()
        with ambient.seeded(0):
            self.adapter.reset()
        found = {each: int(self.upper.logits(each).argmax()) for each in self.test}
        self.adapter.load(state)
        return found

    def targets(self, index: int, count: int = 1) -> list[Question]:
        """Test prompts that the tuned model answers rightly, in the file's order."""
        right = [each for each, answer in self.base_answers.items() if answer == each.right]
        if not right:
            raise UsageError(f"The tuned model answers no test prompt of {self.task.name} rightly: name another.")
        return [right[(index * count + place) % len(right)] for place in range(count)]

    def sides(self) -> list[LocalExecutor]:
        """The adapted model, as it is now, on the two backends."""
        return [self.open(self.adapted, each, self.test[0].call) for each in self.backends]

    def probes(self, module: nn.Module, call: Call, backends: Sequence[Backend] = ()) -> list[LocalExecutor]:
        sides = [self.open(Model(module, self.model.name), probing(each), call) for each in backends or self.backends]
        for side in sides:
            side.run(call)
        require_real(sides)
        return sides
