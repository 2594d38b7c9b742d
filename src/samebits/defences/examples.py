"""The user's tensors or prompts as calls whose outputs are scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt, are_prompts, read_prompts
from samebits.models.model import Model, main_device
from samebits.models.text import Encoded
from samebits.tasks.driving import Batch
from samebits.tasks.jobs import encode, scoring_batch
from samebits.tasks.prompt_batches import BATCH, grouped
from samebits.tasks.task import Task, scores


@dataclass(frozen=True)
class Example:
    call: Call
    prompts: Sequence[Encoded] = ()

    @property
    def batch(self) -> Batch:
        return replace(Batch.of(self.call), prompts=self.prompts)

    def read(self, output: Any, task: Task) -> trees.Leaves:
        """What the task takes of an output. A prompt with choices answers with one of those."""
        found = task.read(trees.leaves(output), self.batch, lambda: output)
        if not any(encoded.choices for encoded in self.prompts):
            return found
        logits = scores(found).clone()
        for row, encoded in enumerate(self.prompts):
            if encoded.choices:
                logits[row, 0] = torch.finfo(logits.dtype).min
                logits[row, 0, encoded.choices] = scores(found)[row, 0, encoded.choices]
        return {"": logits}

    def changed(self, first: Any, second: Any, task: Task) -> Tensor | None:
        """For each sample, whether two outputs give other answers. None if the task has none."""
        return task.compare(self.read(first, task), self.read(second, task), self.batch).changed


def scores_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else scores(trees.leaves(output))


def plainly(module: nn.Module, call: Call) -> Any:
    """A call on the module itself, batched as a backend would batch it."""
    if call.procedure is None:
        return call.copy().on(module)
    return call.procedure.serve(lambda step: step.to(device=main_device(module)).on(module), call, {})


def prompt_example(model: Model, prompts: Sequence[Prompt], steps: int = 1) -> Example:
    """A language model scores the first `steps` tokens of its own reply."""
    batch = scoring_batch(model, prompts, steps)
    return Example(batch.call, batch.prompts)


def read_examples(testbed: Testbed, inputs: object, limit: int | None, steps: int = 1) -> Iterator[Example]:
    if not are_prompts(inputs, testbed.model.text):
        pixels = isinstance(inputs, Tensor) and testbed.model.is_pixels(inputs)
        for call in testbed.calls(inputs, limit)[0]:
            yield from (
                (Example(each.map(testbed.model.prepare)) for each in call.split(16)) if pixels else [Example(call)]
            )
        return
    prompts = read_prompts(inputs, limit)
    for samples in grouped(range(len(prompts)), encode(testbed.model, prompts, steps), BATCH):
        yield prompt_example(testbed.model, [prompts[each] for each in samples], steps)
