"""Turn prompts into batches. Every command builds its prompt calls here."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from samebits.inputs.call import Procedure
from samebits.models.text import Encoded, Text
from samebits.tasks.driving import Batch
from samebits.tasks.prompting import prompt_call

BATCH = 8


def prompt_batches(
    procedure: Procedure, text: Text, prompts: Sequence[Encoded], samples: Sequence[int], sizes: Collection[int] = ()
) -> Iterator[Batch]:
    """The given samples, in batches that can hold those of each size that a backend asks for."""
    for group in grouped(samples, prompts, max([BATCH, *sizes])):
        yield prompt_batch(procedure, text, [prompts[sample] for sample in group], group)


def prompt_batch(procedure: Procedure, text: Text, prompts: Sequence[Encoded], samples: Sequence[int] = ()) -> Batch:
    call = prompt_call(procedure, [encoded.tokens for encoded in prompts])
    if any(any(encoded.types) for encoded in prompts):
        types = [torch.tensor(encoded.types or [0] * len(encoded.tokens)) for encoded in prompts]
        call = replace(call, kwargs={**call.kwargs, "types": pad_sequence(types, batch_first=True)})
    labels = [encoded.label for encoded in prompts if encoded.label is not None]
    call = replace(call, labels=torch.tensor(labels) if len(labels) == len(prompts) else None)
    return Batch(replace(call, alone=prompts[0].prompt.alone), samples or range(len(prompts)), None, prompts, text)


def grouped(samples: Sequence[int], prompts: Sequence[Encoded], size: int) -> Iterator[list[int]]:
    for alone, run in itertools.groupby(samples, lambda sample: prompts[sample].prompt.alone):
        rest, step = list(run), 1 if alone else size
        groups = [rest[start : start + step] for start in range(0, len(rest), step)]
        if step > 1 and len(groups) > 1 and len(groups[-1]) == 1:
            # A compiler would compile again for a last batch of one.
            groups[-1].insert(0, groups[-2].pop())
        yield from groups
