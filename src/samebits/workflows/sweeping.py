"""`sweep`: change one serving condition at a time, and rank them by how far the outputs move."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits import progress
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.backends.compiled import Inductor
from samebits.backends.eager import Eager
from samebits.comparison.comparing import compare
from samebits.comparison.results import WORST_FIRST, Pair, Verdict
from samebits.errors import CannotRun, UsageError
from samebits.inputs.prompts import are_prompts
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.results import document, plain

SAMPLES = 8


@dataclass(frozen=True)
class Condition:
    name: str
    pair: Pair


@dataclass(frozen=True)
class Sweep:
    conditions: list[Condition]
    """The one that changes most answers first, and then by the largest difference."""
    skipped: list[str]

    @property
    def verdict(self) -> Verdict:
        return min((each.pair.verdict for each in self.conditions), key=WORST_FIRST.index, default="inconclusive")

    @property
    def advice(self) -> str:
        if not self.conditions:
            return "No condition could be tried."
        if unsound := [each.name for each in self.conditions if each.pair.verdict in ("fault", "inconclusive")]:
            return f"Do not serve with {' or '.join(unsound)} until the cause above is removed."
        if changing := [each.name for each in self.conditions if each.pair.flips]:
            cause = "quantisation" if self.verdict == "quantisation" else "rounding"
            return (
                f"Answers change with {', '.join(changing)}, by {cause} alone: validate under the conditions that "
                "you serve, or raise the precision."
            )
        return "No condition changed an answer on these samples; those at the top are the likeliest to on others."

    def __str__(self) -> str:
        lines = [f"{each.name}: {each.pair.summary}" for each in self.conditions]
        return "\n".join([*lines, *self.skipped, self.advice])

    def to_dict(self) -> dict[str, Any]:
        flips = sorted({index for each in self.conditions for index in each.pair.flips})
        return document("sweep", **plain(self), verdict=self.verdict, flips=flips, advice=self.advice)


def _conditions(model: Model, backends: list[Backend], prompts: bool) -> Iterator[tuple[Backend, str, str]]:
    """A backend, an option, and a value that the backend does not have: its own would prove nothing.

    Conditions that any backend has are tried on the first, which needs no compiling for each.
    """
    first = batched = backends[0]
    options = first.options
    if options.get("batch") == 1:
        # Alone, a sample has no padding and no neighbours.
        batched = replace(first, label=f"{first.label} in batches of {SAMPLES}", options=options | {"batch": SAMPLES})
    yield batched, "batch", "1"
    threads = options.get("threads", torch.get_num_threads() if issubclass(first.runner, Eager) else None)
    yield first, "threads", "2" if threads == 1 else "1"
    dtype = options.get("dtype") or model.dtype or torch.float32
    yield first, "dtype", "bf16" if dtype == torch.float32 else "f32"
    if attention := getattr(getattr(model.module, "config", None), "_attn_implementation", None):
        yield first, "attention", "sdpa" if options.get("attention", attention) == "eager" else "eager"
    if prompts and model.text:
        padding = options.get("padding", model.text.feeding.side)
        yield batched, "neighbours", "own" if options.get("neighbours") == "noise" else "noise"
        yield batched, "padding", "right" if padding == "left" else "left"
        if model.text.kind == "causal" and first.traits.keeps_cache:
            yield first, "cache", "off" if options.get("cache", True) else "on"
    for backend in (each for each in backends if each.runner is Inductor):
        yield backend, "dynamic", "off" if backend.options.get("dynamic", prompts) else "on"
        yield backend, "mode", "default" if backend.options.get("mode") == "max-autotune" else "max-autotune"


def sweep(
    model: ModelLike,
    inputs: object,
    on: BackendLike | Iterable[BackendLike] = "eager",
    *,
    limit: int | None = None,
    **options: Any,
) -> Sweep:
    """Compare a backend with itself under each condition, on 8 samples by default. `options` go to `compare`."""
    backends, loaded = parse_backends(on, at_least=1), load_model(model)
    inputs = list(itertools.islice(inputs, limit or SAMPLES)) if isinstance(inputs, Iterator) else inputs
    options |= {"limit": limit or SAMPLES}
    conditions, skipped = list[Condition](), list[str]()
    trials = list(_conditions(loaded, backends, are_prompts(inputs, loaded.text)))
    with progress.task("Sweeping", len(trials)) as advance:
        for place, (backend, key, text) in enumerate(trials):
            try:
                conditions.append(_tried(loaded, inputs, backend, key, text, options))
            except (CannotRun, UsageError) as reason:
                # An error in the first comparison is one of the model or the inputs.
                if isinstance(reason, UsageError) and not place:
                    raise
                skipped.append(f"{key}={text}. {reason}")
            advance(1)
    return Sweep(sorted(conditions, key=_effect, reverse=True), skipped)


def _tried(model: Model, inputs: object, backend: Backend, key: str, text: str, options: dict[str, Any]) -> Condition:
    name, runner = f"{key}={text}", backend.runner
    if key not in runner.accepts or (key == "dtype" and runner.is_foreign(backend.options)):
        raise CannotRun(f"{backend.label} cannot set it.")
    changed = replace(backend, label=f"with {name}", options=backend.options | {key: runner.accepts[key](text)})
    # Static shapes would compile once for each token of a growing cache.
    static: dict[str, Any] = {"new_tokens": 1, "decode": 0} if name == "dynamic=off" else {}
    if key in ("batch", "neighbours") and model.text and not backend.options.get("padding", model.text.feeding.side):
        raise CannotRun("This model's prompts always run alone.")
    result = compare(model, inputs, [backend, changed], **options | static)
    if result.samples == 1 and key in ("batch", "neighbours", "padding"):
        raise CannotRun("It needs two or more samples.")
    return Condition(name, result.pairs[0])


def _effect(condition: Condition) -> tuple[int, float]:
    pair = condition.pair
    return len(pair.flips), pair.distances.max_absolute if pair.distances else 0.0
