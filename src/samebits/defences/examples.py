"""The user's tensors or prompts as calls whose outputs are scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.comparison.prompted import BATCH, batched, text_of
from samebits.execution.lineup import Lineup
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt, are_prompts, pick, read_prompts
from samebits.models.model import Model, main_device
from samebits.tasks import answers
from samebits.tasks.prompting import Encode, Generate, Score, prompt_call


@dataclass(frozen=True)
class Example:
    call: Call
    choices: Sequence[Sequence[int]] = ()
    """For each prompt, the tokens that its answer is chosen among. Empty for the whole vocabulary."""

    def answers(self, output: Any, answer: answers.Answer) -> Tensor:
        """One row for each sample."""
        found = answer.of(trees.leaves(output), lambda: output, self.call.samples)
        for row, tokens in enumerate(self.choices):
            if tokens:
                found[row] = tokens[int(output[row, 0, tokens].argmax())]
        return found


def scores_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else answers.scores(trees.leaves(output))


def plainly(module: nn.Module, call: Call) -> Any:
    """A call on the module itself, batched as a backend would batch it."""
    if call.procedure is None:
        return call.copy().on(module)
    return call.procedure.serve(lambda step: step.to(device=main_device(module)).on(module), call, {})


def prompt_example(model: Model, prompts: Sequence[Prompt], steps: int = 1) -> Example:
    """A language model scores the first `steps` tokens of its own reply."""
    text = text_of(model)
    encoded = [text.encode(each, steps) for each in prompts]
    choices = [text.choice_tokens(each) for each in prompts]
    if text.kind == "causal":
        reply = torch.zeros(len(encoded), 1, dtype=torch.long)
        if steps > 1:
            reply = plainly(model.module, prompt_call(Generate.of(text, steps, False), encoded))["tokens"]
        call = prompt_call(Score.of(text), encoded, tokens=reply)
        known = [(each, tokens) for each, tokens in zip(prompts, choices, strict=True) if tokens and each.answer]
        labels = [tokens[pick(each.answer or "", each.choices, each.name)] for each, tokens in known]
    else:
        call = prompt_call(Encode.of(text), encoded)
        labels = [pick(each.answer, model.classes, each.name) for each in prompts if model.classes and each.answer]
    return Example(replace(call, labels=torch.tensor(labels)) if len(labels) == len(prompts) else call, choices)


def read_examples(lineup: Lineup, inputs: object, limit: int | None, steps: int = 1) -> Iterator[Example]:
    if not are_prompts(inputs, lineup.model.text):
        pixels = isinstance(inputs, Tensor) and lineup.model.is_pixels(inputs)
        for call in lineup.calls(inputs, limit)[0]:
            yield from (
                (Example(each.map(lineup.model.prepare)) for each in call.split(16)) if pixels else [Example(call)]
            )
        return
    prompts = read_prompts(inputs, limit)
    for samples in batched(range(len(prompts)), prompts, BATCH):
        yield prompt_example(lineup.model, [prompts[each] for each in samples], steps)
