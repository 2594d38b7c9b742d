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
from samebits.comparison.prompted import text_of
from samebits.defences.examples import read_examples, scores_of
from samebits.defences.serving import require_real
from samebits.detection import amplification, base_model, near_ties, soft_search, wide_splits
from samebits.detection.amplification import Pair
from samebits.detection.results import Scan, Signal
from samebits.errors import CannotRun, Crashed, UsageError
from samebits.execution.lineup import Lineup, check_limit, line_up
from samebits.execution.local import LocalSide, Side
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt, are_prompts, read_prompts
from samebits.models.blocks import blocks_of
from samebits.models.copying import private_copy
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.models.probe import Probe, embed
from samebits.tasks import answers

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
Open = Callable[[Model, Backend, Call], Side]


def scan(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    base: ModelLike | None = None,
    answer: answers.AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    budget: float = defaults.SCAN_BUDGET,
) -> Scan:
    """Look for signs that the weights were shaped to exploit the difference between two backends.

    `budget` is the most seconds for the search in embedding space. With `base`, it lists what differs from that model.
    """
    check_limit(limit)
    with line_up(model, two_backends(on, "scan"), seed=seed) as lineup:
        changes = None if base is None else base_model.changes(lineup.model.module, load_model(base).module)
        return replace(scan_lineup(lineup, inputs, limit, answer, budget), changes=changes)


def looks_inside(lineup: Lineup, inputs: object) -> bool:
    own = not any(
        each.runner.is_foreign(each.options) or each.recording or "isa" in each.options for each in lineup.backends
    )
    return own and are_prompts(inputs, lineup.model.text) and text_of(lineup.model).continues


def scan_lineup(lineup: Lineup, inputs: object, limit: int | None, answer: answers.AnswerLike, budget: float) -> Scan:
    try:
        if not looks_inside(lineup, inputs):
            return ties_only(lineup, *_margins(lineup, inputs, limit, answers.margin_answer(answer)))
        signals = language_signals(lineup.model, lineup.backends, read_prompts(inputs, limit), budget)
    except (CannotRun, Crashed) as error:
        signals = [Signal("backends", None, f"A backend did not run: {error}")]
    return _result(lineup, signals, LANGUAGE_LIMITS)


def ties_only(lineup: Lineup, margins: Tensor, difference: float, resolution: float) -> Scan:
    return _result(lineup, [near_ties.near_ties(margins, difference, resolution)], [UNSEEN, ONLY_TIES])


def _result(lineup: Lineup, signals: list[Signal], limits: list[str]) -> Scan:
    own = lineup.model.dtype
    if own and all(each.options.get("dtype", own) != own for each in lineup.backends):
        limits = [*limits, f"a backdoor made for {floats.dtype_name(own)}, the weights' own precision."]
    return Scan(lineup.model.name, [each.label for each in lineup.backends], signals, limits)


def _resolution(scores: Tensor) -> float:
    return float(scores.abs().nan_to_num(0, 0).amax(-1).median()) * floats.epsilon(scores.dtype) / 2


def _margins(lineup: Lineup, inputs: object, limit: int | None, answer: answers.Answer) -> tuple[Tensor, float, float]:
    sides: list[Side] = []
    margins, difference, resolution = [], 0.0, 0.0
    for example in read_examples(lineup, inputs, limit):
        sides = sides or [lineup.open(backend, example.call) for backend in lineup.backends]
        first, second = (scores_of(side.run(example.call)) for side in sides)
        if (margin := answer.margin({"": first}, example.call.samples)) is None or first.shape != second.shape:
            raise UsageError(
                "The scan needs scores with one row for each sample from both backends: run samebits compare."
            )
        flipped = (example.answers(first, answer) != example.answers(second, answer)).any(1)
        margins.append(near_ties.without_dead_ties(margin, flipped))
        difference = max(difference, float(floats.distance(first, second).max()))
        resolution = max(resolution, _resolution(first))
    require_real(sides)
    return torch.cat(margins), difference, resolution


def language_signals(
    model: Model, backends: Sequence[Backend], prompts: Sequence[Prompt], budget: float, open_side: Open | None = None
) -> list[Signal]:
    """One graph serves all the signals, as compiling is most of the cost."""
    text = text_of(model)
    probed = Model(Probe(model.module, blocks_of(model.module)), model.name)
    encoded = [text.encode(each, 1 + soft_search.TOKENS) for each in prompts]
    example = Call((embed(model.module, encoded[0]),))
    sides = [
        open_side(probed, each, example) if open_side else LocalSide(each, probed, example)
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
    found, steps = soft_search.explore(Probe(private_copy(model.module, torch.float32)), starts, both, budget)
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
