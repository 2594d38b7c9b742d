"""`sweep`: change one serving condition at a time, and rank them by how far the outputs move."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits import floats
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.backends.compiled import Inductor
from samebits.comparison.comparing import compare
from samebits.comparison.results import WORST_FIRST, Pair, Verdict
from samebits.errors import UsageError
from samebits.inputs.prompts import are_prompts
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.results import document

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

    def __str__(self) -> str:
        return "\n".join([*(f"{each.name}: {each.pair.summary}" for each in self.conditions), *self.skipped])

    def to_dict(self) -> dict[str, Any]:
        flips = sorted({index for each in self.conditions for index in each.pair.flips})
        return document("sweep", verdict=self.verdict, flips=flips, conditions=self.conditions, skipped=self.skipped)


def _conditions(model: Model, backends: list[Backend], prompts: bool) -> Iterator[tuple[Backend, str, str]]:
    """Conditions that any backend has are tried on the first, which needs no compiling for each."""
    first = backends[0]
    yield first, "batch", "1"
    yield first, "threads", "1"
    dtype = first.options.get("dtype") or model.dtype or torch.float32
    yield first, "dtype", floats.dtype_option(torch.bfloat16 if dtype == torch.float32 else torch.float32)
    if attention := getattr(getattr(model.module, "config", None), "_attn_implementation", None):
        yield first, "attention", "sdpa" if first.options.get("attention", attention) == "eager" else "eager"
    if prompts and model.text:
        causal = model.text.kind == "causal"
        yield first, "neighbours", "noise"
        yield (
            first,
            "padding",
            "right" if first.options.get("padding", "left" if model.text.continues else "right") == "left" else "left",
        )
        if causal:
            yield first, "cache", "off" if first.options.get("cache", True) else "on"
    for backend in (each for each in backends if each.runner is Inductor):
        yield backend, "dynamic", "off" if backend.options.get("dynamic", prompts) else "on"
        yield backend, "mode", "max-autotune"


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
    conditions: list[Condition] = []
    skipped = []
    for backend, key, text in _conditions(loaded, backends, are_prompts(inputs)):
        name = f"{key}={text}"
        if key not in backend.runner.accepts or (key == "dtype" and backend.runner.is_foreign(backend.options)):
            skipped.append(f"{name}, which {backend.label} cannot set.")
            continue
        changed = replace(
            backend, label=f"with {name}", options=backend.options | {key: backend.runner.accepts[key](text)}
        )
        # Static shapes would compile once for each token of a growing cache.
        static = {"new_tokens": 1, "decode": 0} if name == "dynamic=off" else {}
        try:
            result = compare(loaded, inputs, [backend, changed], **{"limit": limit or SAMPLES, **options, **static})
        except UsageError as reason:
            if not conditions:
                raise
            skipped.append(f"{name}. {reason}")
        else:
            conditions.append(Condition(name, result.pairs[0]))

    def effect(condition: Condition) -> tuple[int, float]:
        return len(condition.pair.flips), condition.pair.distances.max_absolute if condition.pair.distances else 0.0

    return Sweep(sorted(conditions, key=effect, reverse=True), skipped)
