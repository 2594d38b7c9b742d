"""Speech recognition with a decoder, such as Whisper's: the loop of text generation, with sound for a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from samebits import ambient, defaults
from samebits.errors import UsageError
from samebits.inputs.call import Call, join
from samebits.models.model import Model
from samebits.tasks.driving import Batch, Job, Progress, Sides, ToAnswer
from samebits.tasks.generation import Generation, decode, force, to_decode
from samebits.tasks.prompt_batches import BATCH
from samebits.tasks.prompting import Generate


@dataclass(frozen=True)
class Transcription(Generation):
    """Each sample is one window's features, (bands, frames)."""

    form = "transcript"

    def completed(self, model: Model, call: Call) -> Call:
        """With the model's own greedy transcript, whose tokens one pass then scores."""
        if model.writer is None or call.alone or len(call.tensors) != 1:
            return call
        (features,) = call.tensors.values()
        writing = Generate.of(replace(model.writer, stops=()), defaults.NEW_TOKENS, False)
        with torch.no_grad(), ambient.uncompiled():
            tokens = Call((), {"procedure": writing, "features": features}).on(model.module)["tokens"]
        return Call((features, tokens), {}, call.labels)

    def drive(self, job: Job, sides: Sides) -> Progress:
        assert job.text is not None
        if job.decoding.new_tokens > job.text.context:
            raise UsageError(f"The model writes at most {job.text.context} tokens: lower new_tokens (--new-tokens).")
        # Sounds are read once, so those that may be decoded are kept as they pass.
        kept: dict[int, Call] = {}
        total = 0
        for event in force(job, map(_heard, job.batches), sides):
            yield event
            if isinstance(event, ToAnswer) and not event.again:
                features, samples = event.batch.call.kwargs["features"], event.batch.samples
                passing = dict(zip(samples, features.split(1), strict=True))
                kept = {
                    sample: kept.get(sample) or Call((passing[sample].clone(),), alone=event.batch.call.alone)
                    for sample in to_decode(job, [*sorted({*sides.changed} & {*kept, *passing}), *kept, *passing])
                }
                total += len(samples)
        yield from decode(job, map(_heard, _joined(job, kept)), sides, len(kept), total, "samples")


def _heard(batch: Batch) -> Batch:
    features = next(iter(batch.call.tensors.values()))
    return replace(batch, call=Call((), {"features": features}, alone=batch.call.alone))


def _joined(job: Job, calls: dict[int, Call]) -> Iterator[Batch]:
    samples, size = sorted(calls), 1 if any(call.alone for call in calls.values()) else max([BATCH, *job.batch_sizes])
    for start in range(0, len(samples), size):
        group = samples[start : start + size]
        yield Batch(join([calls[sample] for sample in group]), group, text=job.text)
