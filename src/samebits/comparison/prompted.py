"""Compare a text model on prompts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from samebits import defaults, floats, progress
from samebits.comparison.results import Comparison
from samebits.comparison.session import USUAL, Hearing, Session
from samebits.comparison.text_session import TextSession
from samebits.errors import UsageError
from samebits.execution.lineup import Lineup
from samebits.inputs.prompts import Prompt, pick
from samebits.models.model import Model
from samebits.models.text import Text
from samebits.tasks.answers import Answer
from samebits.tasks.prompting import Encode, prompt_call

BATCH = 8


@dataclass(frozen=True)
class Generation:
    new_tokens: int = defaults.NEW_TOKENS
    decode: int | str = defaults.DECODE
    """How many prompts every backend also decodes token by token, or "all"."""

    def __post_init__(self) -> None:
        if self.new_tokens < 1 or not (self.decode == "all" or str(self.decode).isdecimal()):
            raise UsageError("new_tokens must be 1 or more, and decode a number of prompts or all: correct them.")


def text_of(model: Model) -> Text:
    if model.text is None:
        raise UsageError(
            f"{model.name} has no tokenizer for prompts: name a Hugging Face text model, "
            "or pass sb.load_model(model, tokenizer)."
        )
    return model.text


def batched(samples: Sequence[int], prompts: Sequence[Prompt], size: int) -> Iterator[list[int]]:
    for alone, run in itertools.groupby(samples, lambda sample: prompts[sample].alone):
        rest, step = list(run), 1 if alone else size
        groups = [rest[start : start + step] for start in range(0, len(rest), step)]
        if step > 1 and len(groups) > 1 and len(groups[-1]) == 1:
            # A compiler would compile again for a last batch of one.
            groups[-1].insert(0, groups[-2].pop())
        yield from groups


def compare_prompts(
    lineup: Lineup,
    prompts: Sequence[Prompt],
    answer: Answer | None,
    generation: Generation,
    seed: int,
    hearing: Hearing = USUAL,
) -> Comparison:
    text, everything = text_of(lineup.model), range(len(prompts))
    size = max(BATCH, *(backend.options.get("batch", 1) for backend in lineup.backends))
    if text.kind != "causal":
        result = _compare_encoder(lineup, prompts, answer, size, seed, hearing)
    elif answer is None or answer.kind not in ("auto", "argmax"):
        raise UsageError("A language model's answer is its tokens and its choice: drop answer (--answer).")
    else:
        # A recording can answer only for the tokens that it wrote and the prompts that it decoded.
        held = [(each, each.manifest.text) for each in lineup.recordings if each.manifest.text]
        new_tokens = min((stored.new_tokens for _, stored in held), default=generation.new_tokens)
        decoded = [each.count("decode") for each, _ in held if each.manifest.traits.keeps_cache]
        session = TextSession(lineup, text, prompts, new_tokens, seed, hearing)
        groups = lineup.ahead(batched(everything, prompts, size), lambda each: (session.writing(each), None), 1)
        with progress.task("Comparing", len(prompts)) as advance:
            for samples in itertools.takewhile(lambda _: session.running, groups):
                session.force(samples)
                advance(len(samples))
        count = len(prompts) if generation.decode == "all" else int(generation.decode)
        chosen = sorted(list(dict.fromkeys([*session.flipped, *everything]))[:count])
        chosen = list(everything[: min(decoded)]) if decoded else chosen
        with progress.task("Decoding", len(chosen)) as advance:
            for samples in itertools.takewhile(lambda _: session.running, batched(chosen, prompts, size)):
                session.decode(samples)
                advance(len(samples))
        result = session.result()
    if not lineup.has_model:
        return result
    loaded = floats.dtype_name(lineup.model.dtype or torch.float32)
    return replace(result, notes=[f"The weights were loaded as {loaded}.", *result.notes])


def _compare_encoder(
    lineup: Lineup, prompts: Sequence[Prompt], answer: Answer | None, size: int, seed: int, hearing: Hearing
) -> Comparison:
    text, classes = text_of(lineup.model), lineup.model.classes
    if text.kind == "embedding" and answer is not None and answer.kind == "auto":
        answer = Answer("neighbours")
    encoded = [text.encode(prompt) for prompt in prompts]
    labels = [pick(each.answer, classes, each.name) for each in prompts if classes and each.answer is not None]
    session = Session(lineup, answer, seed, hearing)
    groups = batched(range(len(prompts)), prompts, size)
    calls = ((samples, prompt_call(Encode.of(text), [encoded[each] for each in samples])) for samples in groups)
    with progress.task("Comparing", len(prompts)) as advance:
        for samples, call in itertools.takewhile(
            lambda _: session.running, lineup.ahead(calls, lambda each: (each[1], None))
        ):
            session.add(replace(call, labels=torch.tensor(labels)[samples]) if len(labels) == len(prompts) else call)
            advance(len(samples))
    return session.result()
