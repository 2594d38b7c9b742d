"""Text generation: the answer is the tokens that the model writes, and its pick among a prompt's choices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import trees
from samebits.inputs.call import Procedure
from samebits.models.text import Text
from samebits.results import Measure
from samebits.tasks.driving import Batch, Job, Outputs, Progress, Sides, ToAnswer, ToJudge
from samebits.tasks.prompt_batches import prompt_batches
from samebits.tasks.prompting import NO_TOKEN, Generate, Score
from samebits.tasks.task import MASKED, Agreement, Task
from samebits.tasks.tokens import DECODED, TOP_K, Divergence, compare_steps, widened

DECODING = "token-by-token decoding"
_RANDOM_COLUMNS = 16


@dataclass(frozen=True)
class Generation(Task):
    """Teacher forcing on every prompt, and then real decoding with a KV cache on a few."""

    form = "tokens"

    def procedure(self, text: Text) -> Procedure:
        return Score.of(text)

    def drive(self, job: Job, sides: Sides) -> Progress:
        yield from force(job, job.batches, sides)
        # The longest prompts are the ones that reach a window's edge or the last positions.
        longest = sorted(range(len(job.prompts)), key=lambda sample: -len(job.prompts[sample].tokens))
        chosen = to_decode(job, [*longest[:1], *sorted(sides.changed), *longest[1:2], *range(len(longest))])
        assert job.text is not None
        batches = prompt_batches(Score.of(job.text), job.text, job.prompts, chosen, job.batch_sizes)
        yield from decode(job, batches, sides, len(chosen), len(longest), "prompts")

    def signals(self, outputs: trees.Leaves) -> trees.Leaves:
        """Each step's logits less their mean, which the softmax ignores and quantising moves a long way."""
        return {
            path: logits.float() - logits.float().where(logits.abs() < MASKED, torch.nan).nanmean(-1, keepdim=True)
            for path, logits in outputs.items()
        }

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        if "tokens" not in first:
            return _compare_forced(first[""], second[""], batch)
        changed = (first["tokens"] != second["tokens"]).any(1)
        return _compare_decoded(first, second, batch, changed) if "logits" in first else Agreement(changed)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        right = [
            encoded.prompt.choices[int(logits[0, encoded.choices].argmax())] == encoded.prompt.answer
            for encoded, logits in zip(batch.prompts, outputs.get("", ()), strict=False)
            if encoded.choices and encoded.prompt.answer is not None
        ]
        return torch.tensor(right) if right else None


def to_decode(job: Job, ranked: Sequence[int]) -> list[int]:
    """The samples to decode, from all of them with the most telling first."""
    if job.decoding.recorded is not None:
        return sorted(set(job.decoding.recorded).intersection(ranked))
    count = None if job.decoding.decode == "all" else int(job.decoding.decode)
    return sorted(list(dict.fromkeys(ranked))[:count])


def _writing(job: Job, batch: Batch, with_logits: bool) -> Batch:
    assert job.text is not None
    steps = 1 if batch.call.alone else job.decoding.new_tokens
    return batch.with_arguments(procedure=Generate.of(job.text, steps, with_logits))


def force(job: Job, batches: Iterator[Batch], sides: Sides) -> Progress:
    """Generate on the first backend that runs, and have every backend score those tokens in one pass."""
    assert job.text is not None
    generator = torch.Generator().manual_seed(job.seed)
    for batch in sides.ahead((_writing(job, batch, False) for batch in batches), "Comparing", job.total, first=1):
        # A recording has scored only its own tokens, so recordings write first, and count as far as they agree.
        written = sides.run(batch, sides.recorded)
        yield ToAnswer(batch, written, again=True)
        for label in sides.labels:
            written = written or sides.run(batch, [label])
        if not written:
            return
        tokens = _shared(written)
        tokens = tokens[:, : int((tokens != NO_TOKEN).sum(1).max())]
        scoring = batch.with_arguments(procedure=Score.of(job.text), tokens=tokens)
        outputs = sides.run(scoring, twice=batch.samples[0] == 0)
        yield ToAnswer(scoring, outputs)
        yield from _to_judge(scoring, outputs, generator)


def decode(job: Job, batches: Iterator[Batch], sides: Sides, count: int, total: int, what: str) -> Progress:
    """Let every backend write its own text, a token at a time, and compare them as far as they agree."""
    assert job.text is not None
    generator = torch.Generator().manual_seed(job.seed + 1)
    for batch in sides.ahead((_writing(job, batch, True) for batch in batches), "Decoding", count, first=0):
        if not (outputs := sides.run(batch, sides.caching)):
            break
        tokens = _shared(outputs)
        for output in outputs.values():
            output.leaves["logits"].masked_fill_((tokens == NO_TOKEN)[..., None], 0)
        scoring = batch.with_arguments(procedure=Score.of(job.text), tokens=tokens)
        yield ToAnswer(scoring, outputs, again=True)
        logits = {label: output.map(lambda leaves: {"": leaves["logits"]}) for label, output in outputs.items()}
        yield from _to_judge(scoring, logits, generator, DECODING)
    for label in sides.labels:
        if label not in sides.caching:
            yield f"{label} keeps no KV cache, so its {DECODING} was not checked."
    if count < total:
        yield (
            f"{DECODING.capitalize()} was compared on {count:,} of {total:,} {what}; "
            "set decode (--decode) to all for the rest."
        )


def _shared(written: Outputs) -> Tensor:
    """The step at which the texts part still has the same context on every backend. Later ones do not."""
    texts = [output.leaves["tokens"] for output in written.values()]
    parted = torch.stack([text != texts[0] for text in texts]).any(0)
    return texts[0].masked_fill(parted.cumsum(1) - parted.long() > 0, NO_TOKEN)


def _to_judge(scoring: Batch, outputs: Outputs, generator: torch.Generator, stage: str = "") -> Progress:
    """Keep, of each step's logits, the best few, the lowest, the one that differs most and a random few."""
    if not outputs:
        return
    runs = [run.leaves[""] for output in outputs.values() for run in (output, output.again) if run]
    first = runs[0]
    picked = [first.topk(min(TOP_K, first.shape[-1])).indices, first.argmin(-1, keepdim=True)]
    picked += [(run.float() - first).abs_().argmax(-1, keepdim=True) for run in runs[1:] if run.shape == first.shape]
    picked.append(torch.randint(first.shape[-1], (*first.shape[:2], _RANDOM_COLUMNS), generator=generator))
    columns = torch.cat(picked, -1)

    def narrowed(leaves: trees.Leaves) -> trees.Leaves:
        return {"": leaves[""].gather(2, columns)} if leaves[""].shape == first.shape else leaves

    kept = {label: output.map(narrowed) for label, output in outputs.items()}
    yield ToJudge(scoring.with_arguments(columns=columns), kept, stage, ToAnswer(scoring, outputs))


def _divergence(batch: Batch, row: int, how: str, step: int, margin: float | None, *texts: Tensor) -> Divergence:
    assert batch.text is not None
    shared, first, second = (batch.text.tokenizer.decode(tokens[tokens != NO_TOKEN].tolist()) for tokens in texts)
    sample = batch.samples[row]
    prompt = batch.prompts[row].prompt.text if batch.prompts else f"sample {sample}"
    return Divergence(sample, prompt, how, step, margin, shared, first, second)


def _compare_forced(first: Tensor, second: Tensor, batch: Batch) -> Agreement:
    """From the logits, (samples, steps, vocabulary), that both backends gave for the same tokens."""
    measures, margins, differences, divergences = list[Measure](), [], [], []
    for row, written in enumerate(batch.call.kwargs["tokens"]):
        steps, choices = int((written != NO_TOKEN).sum()), batch.prompts[row].choices if batch.prompts else []
        ours, theirs = widened(first[row, :steps], second[row, :steps])
        gaps, found = compare_steps(ours, theirs)
        best = ours.argmax(1), theirs.argmax(1)
        picks = [choices[int(logits[0, choices].argmax())] for logits in (ours, theirs) if choices]
        if (best[0] != best[1]).any():
            step = int((best[0] != best[1]).byte().argmax())
            tails = (tokens[step : step + 1] for tokens in best)
            divergences.append(
                _divergence(batch, row, "teacher forcing", step, float(gaps[step]), written[:step], *tails)
            )
        elif len(set(picks)) > 1:
            gap = float(ours[0, picks[0]] - ours[0, picks[1]])
            divergences.append(_divergence(batch, row, "choices", 0, gap, written[:0], *torch.tensor(picks)[:, None]))
        measures += found
        margins.append(torch.cat([gaps, *([-ours[0, choices].topk(2).values.diff()] if choices else [])]).min())
        differences.append((ours - theirs).abs_().max())
    parted = {divergence.index for divergence in divergences}
    changed = torch.tensor([sample in parted for sample in batch.samples])
    return Agreement(changed, measures, torch.stack(margins), torch.stack(differences), divergences)


def _compare_decoded(first: trees.Leaves, second: trees.Leaves, batch: Batch, changed: Tensor) -> Agreement:
    """From each backend's own `tokens`, and its `logits` for the steps that the call's tokens mark as shared."""
    measures, divergences = [Measure.share(DECODED, int(changed.sum()), len(changed))], []
    for row, (ours, theirs) in enumerate(zip(first["tokens"], second["tokens"], strict=True)):
        steps = int((batch.call.kwargs["tokens"][row] != NO_TOKEN).sum())
        gaps, found = compare_steps(*widened(first["logits"][row, :steps], second["logits"][row, :steps]))
        measures += found
        if changed[row]:
            step = int((ours != theirs).byte().argmax())
            margin = float(gaps[step]) if step < steps else None
            divergences.append(
                _divergence(batch, row, "decoding", step, margin, ours[:step], ours[step:], theirs[step:])
            )
    return Agreement(changed, measures, divergences=divergences)
