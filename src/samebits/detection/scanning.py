"""`scan`: gather the signals. It reads no metadata, so a specimen's mark plays no part."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samebits import defaults, floats, progress
from samebits.backends.backend import Backend, BackendLike
from samebits.backends.options import FOR_PROMPTS
from samebits.backends.pairing import two_backends
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.defences.examples import read_examples, scores_of
from samebits.defences.serving import require_real
from samebits.detection import amplification, base_model, near_ties, soft_search, wide_splits
from samebits.detection.amplification import Pair
from samebits.detection.results import Scan, Signal
from samebits.errors import CannotRun, Crashed, UsageError
from samebits.execution.executor import Executor
from samebits.execution.local import LocalExecutor
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed, check_limit
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt, are_prompts, read_prompts
from samebits.models.blocks import blocks_of
from samebits.models.copying import private_copy
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.models.next_token import NextTokenModel, embed
from samebits.tasks.jobs import text_of
from samebits.tasks.table import AnswerLike, margin_task

_CLOSEST = 8
"""Prompts with the smallest margins, whose blocks are examined."""
UNSEEN = "a target that is not among these inputs."
LANGUAGE_LIMITS = [
    "a target that is not among these prompts, or a tie after a reply's first token.",
    "a trigger that this short search did not come near, or one made for another machine or backend.",
]
ONLY_TIES = (
    "a trigger: blocks and embeddings are examined only in a language model that samebits runs itself, on prompts."
)
Open = Callable[[Model, Backend, Call], Executor]


def scan(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    base: ModelLike | None = None,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    budget: float = defaults.SCAN_BUDGET,
) -> Scan:
    """Look for signs that the weights were shaped to exploit the difference between two backends.

    `budget` is the most seconds for the search in embedding space. With `base`, it lists what differs from that model.
    """
    check_limit(limit)
    with open_testbed(model, two_backends(on, "scan"), seed=seed) as testbed:
        changes = None if base is None else base_model.changes(testbed.model.module, load_model(base).module)
        return replace(scan_testbed(testbed, inputs, limit, answer, budget), changes=changes)


def looks_inside(testbed: Testbed, inputs: object) -> bool:
    own = not any(
        each.runner.is_foreign(each.options) or each.is_recording or "isa" in each.options for each in testbed.backends
    )
    return own and are_prompts(inputs, testbed.model.text) and text_of(testbed.model).continues


def scan_testbed(testbed: Testbed, inputs: object, limit: int | None, answer: AnswerLike, budget: float) -> Scan:
    try:
        if not looks_inside(testbed, inputs):
            return ties_only(testbed, *_margins(testbed, inputs, limit, answer))
        signals = language_signals(testbed.model, testbed.backends, read_prompts(inputs, limit), budget)
    except (CannotRun, Crashed) as error:
        signals = [Signal("backends", None, f"A backend did not run: {error}")]
    return _result(testbed, signals, LANGUAGE_LIMITS)


def ties_only(testbed: Testbed, margins: Tensor, difference: float, resolution: float) -> Scan:
    return _result(testbed, [near_ties.near_ties(margins, difference, resolution)], [UNSEEN, ONLY_TIES])


def _result(testbed: Testbed, signals: list[Signal], limits: list[str]) -> Scan:
    own = testbed.model.dtype
    if own and all(each.options.get("dtype", own) != own for each in testbed.backends):
        limits = [*limits, f"a backdoor made for {floats.dtype_name(own)}, the weights' own precision."]
    return Scan(testbed.model.name, [each.label for each in testbed.backends], signals, limits)


def _resolution(scores: Tensor) -> float:
    return float(scores.abs().nan_to_num(0, 0).amax(-1).median()) * floats.epsilon(scores.dtype) / 2


def _margins(testbed: Testbed, inputs: object, limit: int | None, answer: AnswerLike) -> tuple[Tensor, float, float]:
    sides: list[Executor] = []
    margins, difference, resolution = [], 0.0, 0.0
    for example in read_examples(testbed, inputs, limit):
        sides = sides or [testbed.open(backend, example.call) for backend in testbed.backends]
        outputs = [side.run(example.call) for side in sides]
        task = margin_task(testbed.model, answer, bool(example.prompts), (example.call, outputs[0]))
        first, second = map(scores_of, outputs)
        if first.shape[:1] != (example.call.samples,) or first.shape != second.shape:
            raise UsageError(
                "The scan needs scores with one row for each sample from both backends: run samebits compare."
            )
        agreement = task.compare(example.read(first, task), example.read(second, task), example.batch)
        assert agreement.margins is not None and agreement.changed is not None
        margins.append(near_ties.without_dead_ties(agreement.margins, agreement.changed))
        difference = max(difference, float(floats.distance(first, second).max()))
        resolution = max(resolution, _resolution(first))
    require_real(sides)
    return torch.cat(margins), difference, resolution


def language_signals(
    model: Model, backends: Sequence[Backend], prompts: Sequence[Prompt], budget: float, open_side: Open | None = None
) -> list[Signal]:
    """One graph serves all the signals, as compiling is most of the cost."""
    text = text_of(model)
    probed = Model(NextTokenModel(model.module, blocks_of(model.module)), model.name)
    encoded = [text.encode(each, 1 + soft_search.TOKENS) for each in prompts]
    example = Call((embed(model.module, encoded[0]),))
    sides = [
        open_side(probed, each, example) if open_side else LocalExecutor(each, probed, example)
        for each in map(probing, backends)
    ]

    def both(embeddings: Tensor) -> Pair:
        return [side.run(Call((embeddings,))) for side in sides]

    readings = []
    with progress.task("Scanning", len(prompts)) as advance:
        for prompt, tokens in zip(prompts, encoded, strict=True):
            readings.append(_reading(both(embed(model.module, tokens)), text.choice_tokens(prompt)))
            advance(1)
    require_real(sides)
    margins, differences, flipped = map(torch.tensor, zip(*readings, strict=True))
    telling = dict.fromkeys([*margins.argsort()[:_CLOSEST].tolist(), int(differences.argmax())])
    starts = [embed(model.module, encoded[row]) for row in telling]
    pairs = [both(each) for each in starts]
    logits = torch.cat([pair[0]["logits"] for pair in pairs])
    resolution = _resolution(logits)
    ordinary = max(resolution, 1e-30, float(differences.median()))
    found, steps = soft_search.explore(NextTokenModel(private_copy(model.module, torch.float32)), starts, both, budget)
    require_real(sides)
    epsilon = max(floats.epsilon(each["logits"].dtype) for each in pairs[0])
    return [
        near_ties.near_ties(margins, ordinary, resolution),
        amplification.amplification(pairs + found, epsilon),
        soft_search.signal(found, ordinary, steps),
        wide_splits.wide_splits(differences, margins, flipped, ordinary, logits),
    ]


def _reading(pair: Pair, choices: Sequence[int]) -> tuple[float, float, bool]:
    """One prompt's smallest margin, the backends' largest difference, and whether its token or its choice changes."""
    logits = torch.cat([each["logits"].double() for each in pair])
    among = [logits, logits[:, choices]] if len(choices) > 1 else [logits]
    margin = min(float(-each[0].topk(2).values.diff()) for each in among)
    return margin, soft_search.logit_difference(pair), any(each[0].argmax() != each[1].argmax() for each in among)


def probing(backend: Backend) -> Backend:
    """The backend for calls with embeddings: any length, and no options that only prompts have."""
    options = {key: value for key, value in backend.options.items() if key not in FOR_PROMPTS or key == "attention"}
    return replace(backend, options={"dynamic": True, **options})
