"""Make a task's job from the user's prompts or calls."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from samebits.errors import UsageError
from samebits.inputs.call import Call, Forward, join
from samebits.inputs.prompts import Prompt
from samebits.models.model import Model
from samebits.models.text import Encoded, Text
from samebits.tasks.driving import Batch, Decoding, Job
from samebits.tasks.prompt_batches import prompt_batch, prompt_batches
from samebits.tasks.prompting import Generate
from samebits.tasks.table import own_task


def text_of(model: Model) -> Text:
    if model.text is None:
        raise UsageError(
            f"{model.name} has no tokenizer for prompts: name a Hugging Face text model, "
            "or pass sb.load_model(model, tokenizer)."
        )
    return model.text


def encode(model: Model, prompts: Sequence[Prompt], new_tokens: int) -> list[Encoded]:
    """Every prompt is checked here, before any work, so that a bad one cannot waste it."""
    return [text_of(model).read(prompt, new_tokens, model.classes) for prompt in prompts]


def one_batch(model: Model, prompts: Sequence[Prompt], new_tokens: int = 0) -> Batch:
    """The call that gives the model's scores for these prompts. For one that writes, those of its first token."""
    text = text_of(model)
    batch = prompt_batch(own_task(model).procedure(text), text, encode(model, prompts, new_tokens))
    return (
        batch.with_arguments(tokens=torch.zeros(len(prompts), 1, dtype=torch.long)) if text.kind == "causal" else batch
    )


def batched(forward: Forward, call: Call) -> Any:
    """A call's result from plain calls of the model, batched as a backend would batch them."""
    return forward(call) if call.procedure is None else call.procedure.serve(forward, call, {})


def scoring_batch(model: Model, prompts: Sequence[Prompt], steps: int) -> Batch:
    """Like `one_batch`, but a language model scores the first `steps` tokens of its own reply."""
    batch, text = one_batch(model, prompts, steps), text_of(model)
    if text.kind != "causal" or steps == 1:
        return batch
    writing = batch.with_arguments(procedure=Generate.of(text, steps, False)).call
    written = batched(lambda step: step.to(device=model.device).on(model.module), writing)
    return batch.with_arguments(tokens=written["tokens"])


def prompt_job(model: Model, prompts: Sequence[Encoded], sizes: Collection[int], decoding: Decoding, seed: int) -> Job:
    text = text_of(model)
    batches = prompt_batches(own_task(model).procedure(text), text, prompts, range(len(prompts)), sizes)
    return Job(batches, len(prompts), text, prompts, False, sizes, decoding, seed)


def call_batches(model: Model, calls: Iterator[Call], sizes: Collection[int]) -> Iterator[Batch]:
    start = 0
    for group in _groups(calls, max(sizes, default=1)):
        batch = Batch.of(join(group), start)
        yield replace(batch, sizes=[call.samples for call in group] if group[1:] else None, text=model.writer)
        start += len(batch.samples)


def _groups(calls: Iterator[Call], batch: int) -> Iterator[list[Call]]:
    """Consecutive calls that together fill whole batches, since `batch=N` may be larger than any one call."""
    group: list[Call] = []
    for call in calls:
        if group and not group[0].joins(call):
            yield group
            group = []
        group.append(call)
        samples = sum(member.samples for member in group)
        if samples % batch == 0 or samples >= 4 * batch:
            yield group
            group = []
    if group:
        yield group
