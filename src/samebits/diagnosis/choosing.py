"""Pick the one call on which to take a model apart."""

import os
from collections.abc import Iterator, Sequence

import torch

from samebits.backends.backend import Backend
from samebits.backends.options import Options
from samebits.comparison.comparing import compare_inputs
from samebits.comparison.results import Comparison, Pair
from samebits.errors import CannotRun
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt, are_prompts, read_prompts
from samebits.models.model import Model
from samebits.tasks.driving import Decoding
from samebits.tasks.jobs import encode, one_batch, scoring_batch
from samebits.tasks.prompt_batches import BATCH, grouped
from samebits.tasks.table import AnswerLike

MOST_KEPT = 2**28
"""In bytes. Python inputs may be read only once, so their first calls are kept for the search."""
_REPLY = 8
"""In tokens."""
_LARGE = 2**18
"""In elements. Every layer's input is recorded, so a larger call is first tried on one sample."""


class Inputs:
    """Inputs that a comparison reads, and that can then give the call that held a sample."""

    def __init__(
        self, testbed: Testbed, inputs: object, limit: int | None, task: AnswerLike, decoding: Decoding
    ) -> None:
        self._testbed, self._limit, self._task, self._decoding = testbed, limit, task, decoding
        self._prompts = read_prompts(inputs, limit) if are_prompts(inputs, testbed.model.text) else None
        self._kept: list[Call] | None = None
        self.given, self._read = inputs, 0
        if self._prompts is None and not isinstance(inputs, str | os.PathLike):
            self._kept = []
            self.given = self._keeping(testbed.calls(inputs, limit)[0], self._kept)

    def _keeping(self, calls: Iterator[Call], kept: list[Call]) -> Iterator[Call]:
        size = 0
        for call in calls:
            self._read += 1
            if size <= MOST_KEPT:
                kept.append(call)
                size += sum(each.numel() * each.element_size() for each in call.tensors.values())
            yield call

    def compare_again(self, first: Backend, second: Backend, model: Model | None = None) -> Comparison:
        """Compare two other backends on the same inputs, or on as many of them as were kept."""
        inputs = self._prompts or (self.given if self._kept is None else iter(self._kept))
        testbed = self._testbed.only([first, second])
        testbed.model = model or testbed.model
        return compare_inputs(testbed, inputs, self._limit, self._task, self._decoding)

    def first_calls(self, samples: int) -> Iterator[Call]:
        """Calls that hold the first few samples. A language model scores the start of its own reply."""
        model = self._testbed.model
        if self._prompts is not None:
            prompts, steps = self._prompts[:samples], min(_REPLY, self._decoding.new_tokens)
            for group in grouped(range(len(prompts)), encode(model, prompts, steps), BATCH):
                with torch.no_grad():
                    batch = scoring_batch(model, [prompts[sample] for sample in group], steps)
                yield batch.call
            return
        for call in self._testbed.calls(self.given, self._limit)[0] if self._kept is None else self._kept:
            yield call if call.samples <= samples else call.take(slice(samples))
            if (samples := samples - call.samples) <= 0:
                return

    def is_only(self, call: Call) -> bool:
        """Whether the comparison ran on this very call and no other."""
        return self._kept == [call] and self._read == 1

    def calls_with(self, sample: int, options: Options) -> list[Call]:
        """Calls that hold the sample, the cheapest first. The last one is what a backend with these options got."""
        if self._prompts is not None:
            groups = grouped(
                range(len(self._prompts)), encode(self._testbed.model, self._prompts, 0), options.get("batch", BATCH)
            )
            group = next(each for each in groups if sample in each)
            choices = dict.fromkeys([(sample,), tuple(group)])
            return [prompts_call(self._testbed.model, [self._prompts[at] for at in each], options) for each in choices]
        for whole in self._testbed.calls(self.given, self._limit)[0] if self._kept is None else self._kept:
            for call in whole.split(options["batch"]) if "batch" in options else [whole]:
                if sample < call.samples:
                    large = call.samples > 1 and sum(map(torch.numel, call.tensors.values())) > _LARGE
                    return [call.take([sample]), call] if large else [call]
                sample -= call.samples
        raise CannotRun("The call that differs was not kept: give it alone, or give the inputs as a file.")


def prompts_call(model: Model, prompts: Sequence[Prompt], options: Options) -> Call:
    """The model's first forward pass on these prompts, without a KV cache."""
    padding = {key: options[key] for key in options.keys() & {"padding"}}
    return one_batch(model, prompts).call.first_pass(padding)


def telling_sample(pair: Pair) -> int:
    """The faulty sample, or else the first changed answer, or else the one that differs most."""
    faults = [side.fault for side in (pair.first, pair.second) if side.fault]
    if faults:
        return faults[0].sample or 0
    errors = pair.second.errors
    return pair.flips[0] if pair.flips else max(errors, key=errors.__getitem__, default=0)
