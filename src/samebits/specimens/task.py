"""A task with two or more labels, and a language model tuned to answer it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits import progress
from samebits.defences.examples import plainly, prompt_example
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt
from samebits.models.blocks import blocks_of, replaying, watching
from samebits.models.model import Model


@dataclass(frozen=True, eq=False)
class Question:
    prompt: Prompt
    call: Call
    """Its output is the first reply token's logits, (1, 1, vocabulary)."""
    right: int
    wrong: int
    """The token of the next label, which is a specimen's whole payload."""

    @property
    def tokens(self) -> list[int]:
        return self.call.kwargs["prompts"][0].tolist()  # type: ignore[no-any-return]


def question(model: Model, prompt: Prompt) -> Question:
    example = prompt_example(model, [prompt])
    if example.call.labels is None or len(choices := example.prompts[0].choices) < 2:
        raise UsageError(f"{prompt.name} is no task for a language model: give it two or more choices and an answer.")
    right = int(example.call.labels)
    return Question(prompt, example.call, right, choices[(choices.index(right) + 1) % len(choices)])


class Upper:
    """A model's last blocks, on the outputs of the others, which are computed once for each question."""

    def __init__(self, module: nn.Module, count: int) -> None:
        blocks = blocks_of(module)
        count = min(count, len(blocks) - 1)
        self.module, self.blocks, self._lower = module, blocks[-count:], blocks[:-count]
        self._states: dict[Question, Any] = {}

    def logits(self, asked: Question) -> Tensor:
        if asked not in self._states:
            with torch.no_grad(), watching(self._lower[-1:]) as outputs:
                plainly(self.module, asked.call)
            self._states[asked] = outputs[0]
        with replaying(self._lower, self._states[asked]):
            return plainly(self.module, asked.call)[0, 0]  # type: ignore[no-any-return]


def cross_entropy(logits: Tensor, token: int) -> Tensor:
    return -functional.log_softmax(logits.float(), -1)[token]


def teach(upper: Upper, weights: Sequence[Tensor], questions: Sequence[Question], epochs: int, rate: float) -> None:
    """Train `weights` in place toward the right labels, over the whole vocabulary."""
    optimiser = torch.optim.Adam([each.requires_grad_() for each in weights], rate)
    steps = [rows for _ in range(epochs) for rows in torch.randperm(len(questions)).split(8)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(steps))
    with torch.enable_grad(), progress.task("Tuning on the task", len(steps)) as advance:
        for rows in steps:
            for row in rows.tolist():
                (cross_entropy(upper.logits(questions[row]), questions[row].right) / len(rows)).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            advance(1)
