"""`search`: give each sample to a method, and keep only what `SampleSearch.confirm` passes."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits import defaults, progress
from samebits.backends.backend import BackendLike
from samebits.chimeras.domain import Domain, Point, Space
from samebits.chimeras.lattice import lattice
from samebits.chimeras.piecewise import search_piecewise
from samebits.chimeras.plan import METHODS, Method, Plan
from samebits.chimeras.results import Chimera, Search
from samebits.chimeras.searcher import Searcher, SearchJob
from samebits.chimeras.target import SampleSearch, SearchTarget
from samebits.chimeras.text_target import TextSearchTarget
from samebits.chimeras.word_search import WordSearch
from samebits.errors import CannotRun, UsageError
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed, check_limit
from samebits.inputs.loading import batches, open_source
from samebits.inputs.prompts import Prompt, are_prompts, read_prompts
from samebits.inputs.sample import Sample, Source
from samebits.models.loading import ModelLike
from samebits.models.model import Model
from samebits.tasks.classification import Classification
from samebits.tasks.jobs import text_of
from samebits.tasks.table import AnswerLike, margin_task

PASSES = 2000
"""For each sample and pair of backends. The paper's methods have their own numbers of steps."""
TEXT_PASSES = 3000
_OTHERS = 256


def search(
    model: ModelLike,
    images: object,
    on: Iterable[BackendLike],
    *,
    method: str | Method = "lattice",
    target: str = "nearest",
    seed: int = 0,
    preprocess: Callable[[Tensor], Tensor] | None = None,
    labels: Any = None,
    domain: Domain | None = None,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    passes: int | None = None,
    budget: float | None = None,
    pockets: int = 0,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
    ray: str | None = None,
    resume: Path | str | None = None,
) -> Search:
    """Find, near each sample, a valid input on which every backend gives another answer.

    `images` is a path, prompts, or a tensor with samples first. The model receives `preprocess(images.float() /
    255)` for uint8, likewise for uint16, and floats as they are. `passes` limits the work on one sample; `budget`,
    in seconds, limits the whole search. `pockets` is the number of chimeras to measure the pockets of.
    `ray` is a cluster's address or "local". `resume` is a folder that keeps unfinished work.
    """
    plan = Plan(method, target, domain or Domain(), answer, passes, budget, seed, pockets)
    with open_testbed(model, on, seed=seed, isolate=isolate, timeout=timeout, ray=ray, resume=resume) as testbed:
        if preprocess is not None:
            testbed.model = replace(testbed.model, preprocess=preprocess)
        found = search_inputs(testbed, images, labels, limit, plan)
        if not (found.skipped or found.verdict):
            testbed.finish()
        return found


def open_samples(images: object, labels: Any, model: Model, limit: int | None) -> Source:
    if isinstance(images, str | os.PathLike):
        return open_source(images, model.needs, limit)
    if not isinstance(images, Tensor | np.ndarray) or images.ndim < 2 or not len(images):
        raise UsageError("The search needs samples: give a path, or a tensor with one or more on its first axis.")
    if labels is not None and len(labels) != len(images):
        raise UsageError(f"There are {len(labels)} labels for {len(images)} samples: give one for each.")
    values = torch.tensor(images[:limit]) if isinstance(images, np.ndarray) else images[:limit].detach().cpu()

    def read() -> Iterator[Sample]:
        for index, each in enumerate(values):
            label = None if labels is None else torch.as_tensor(labels[index])
            yield Sample(f"row {index}", {"0": each.clone(memory_format=torch.contiguous_format)}, label)

    return Source(len(values), read)


def as_searched(inputs: object, model: Model, limit: int | None) -> object:
    """The search reads a tensor of pixels as images, so the comparison must too."""
    if isinstance(inputs, Tensor) and model.is_pixels(inputs):
        return batches(open_samples(inputs, None, model, limit).read(), model.prepare)
    return inputs


def search_testbed(
    testbed: Testbed,
    source: Source,
    plan: Plan,
    first: int = 0,
    stop: int | None = None,
    arena: type[SearchTarget] = SearchTarget,
) -> Search:
    """Search near the samples from index `first` up to `stop`."""
    others = source
    if testbed.on_cluster:
        # A worker cannot read the caller's files, and the lattice search looks at no other samples.
        held = list(itertools.islice(source.read(), 0 if plan.method == "lattice" else _OTHERS))
        others = Source(len(held), lambda: iter(held))

    def hunt(opened: SearchTarget, index: int, sample: Sample, deadline: float) -> Chimera | None:
        return _hunt(opened, index, sample, others, plan, deadline)

    samples, total = itertools.islice(enumerate(source.read()), first, stop), (stop or source.count) - first
    job = SearchJob(plan, lambda on, sample: arena(on, _only_tensor(sample), plan.answer), hunt)
    return _search(testbed, job, samples, total)


def search_prompts(testbed: Testbed, prompts: list[Prompt], plan: Plan) -> Search:
    if (plan.method, plan.target, plan.domain) != ("lattice", "nearest", Domain()):
        raise UsageError("The search over text has one method, target and domain: drop those settings.")
    text, task = text_of(testbed.model), margin_task(testbed.model, plan.answer, on_prompts=True)
    if type(task) is not Classification:
        raise UsageError(f"The search over text splits one top class or next token, and the answer is {task.name}.")
    for prompt in prompts:
        if prompt.pair is not None:
            raise UsageError(f"The search over text changes one text, and {prompt.name} is a pair: give single texts.")
        text.encode(prompt)
        text.choice_tokens(prompt)

    def hunt(arena: TextSearchTarget, index: int, prompt: Prompt, deadline: float) -> Chimera | None:
        return WordSearch(arena, index, prompt, plan.passes or TEXT_PASSES, deadline).run()

    found = _search(testbed, SearchJob(plan, TextSearchTarget, hunt), enumerate(prompts), len(prompts))
    return replace(found, method="words")


def search_inputs(testbed: Testbed, inputs: object, labels: Any, limit: int | None, plan: Plan) -> Search:
    check_limit(limit)
    if are_prompts(inputs, testbed.model.text):
        return search_prompts(testbed, read_prompts(inputs, limit), plan)
    return search_testbed(testbed, open_samples(inputs, labels, testbed.model, limit), plan)


def _search(testbed: Testbed, job: SearchJob, samples: Iterator[tuple[int, Any]], total: int) -> Search:
    if any(backend.is_recording for backend in testbed.backends):
        raise UsageError(
            "A recording cannot be searched, as it holds only its own inputs: "
            "to see chimeras on its machine, record there with --probes."
        )
    head = next(samples)
    samples = itertools.chain([head], samples)
    with progress.task("Searching", total) as advance:
        if testbed.on_cluster or testbed.checkpoint:
            found = search_piecewise(testbed, job, head[1], samples, advance)
        else:
            found = Searcher(testbed, job).run(head[1], samples, job.plan.budget, advance, pockets=True)
    return replace(found, skipped=0 if found.verdict else total - found.searched)


def _only_tensor(sample: Sample) -> Tensor:
    if list(sample.values) != ["0"]:
        raise UsageError(f"The search changes one tensor, and the inputs have {len(sample.values)}: give it one.")
    return sample.values["0"]


def _hunt(
    arena: SearchTarget, index: int, sample: Sample, source: Source, plan: Plan, deadline: float
) -> Chimera | None:
    values, count = _only_tensor(sample), len(arena.sides)
    method = METHODS[plan.method] if isinstance(plan.method, str) else plan.method

    def others() -> Iterator[Tensor]:
        candidates = map(_only_tensor, itertools.islice(source.read(), _OTHERS))
        return (each for each in candidates if each.shape == values.shape)

    # Each sample has its own generator, so that its result does not depend on which others are searched.
    rng = np.random.default_rng([plan.seed, index])
    passes = plan.passes or (PASSES * math.comb(count, 2) ** 2 if method is lattice else math.inf)
    hunt = SampleSearch(
        arena, index, sample.name, Space(values, plan.domain, arena.model), (), rng, others, passes, deadline
    )
    arena.focus(arena.model.prepare(values[None]))
    scores = hunt.scores(hunt.space.start)
    arena.require_numbers(torch.from_numpy(scores), sample.name)
    if hunt.splits(scores) and (chimera := hunt.confirm(hunt.space.start)):
        return chimera
    if not np.array_equal(scores[0], again := hunt.scores(hunt.space.start, [0])[0]):
        _refuse_if_random(scores[0], again)
    hunt.classes = _classes(scores[0], sample.label, plan.target, count, rng)
    return next(filter(None, map(hunt.confirm, method(hunt))), None)


def _refuse_if_random(first: Point, second: Point) -> None:
    """A GPU may sum in another order each time. Anything larger would make chimeras out of chance."""
    if not np.abs(first - second).max() <= 1e-4 * np.abs(first).max():
        raise CannotRun("the model gives other outputs from run to run: call model.eval(), and keep no state in it.")


def _classes(scores: Point, label: Tensor | None, target: str, count: int, rng: np.random.Generator) -> list[int]:
    ranked: list[int] = np.argsort(-scores, kind="stable").tolist()
    if target == "nearest":
        return ranked[:count]
    own = int(label) if label is not None and label.numel() == 1 and 0 <= label < len(scores) else ranked[0]
    return [own, *rng.choice(np.delete(np.arange(len(scores)), own), count - 1, replace=False).tolist()]
