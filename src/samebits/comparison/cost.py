"""What the second backend of a pair loses against the first, in the measures that judge a quantised model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from samebits import floats, trees
from samebits.comparison.answers import AnswerStatistics
from samebits.comparison.intervals import AccuracyDrop, MeanKl
from samebits.results import Measure, Rate
from samebits.tasks.retrieval import COSINE, NEW_INDEX, OLD_INDEX
from samebits.tasks.tokens import SAME_TOKEN

_MIXABLE_COSINE = 0.95
_FEWEST_VECTORS = 8


@dataclass(frozen=True)
class Mixing:
    """Whether the second backend's embeddings may be searched together with the first's."""

    allowed: bool | None
    """None if the samples are too few to tell."""
    reason: str

    @classmethod
    def of(cls, measures: Sequence[Measure]) -> "Mixing | None":
        """None for a task other than retrieval."""
        found = {(measure.name, measure.kind): measure for measure in measures}
        if (distance := found.get((COSINE, "mean"))) is None:
            return None
        close = f"their mean cosine to the first backend's is {1 - distance.value:.4f}"
        if not 1 - distance.value >= _MIXABLE_COSINE:
            return cls(False, f"{close}, under {_MIXABLE_COSINE}: embed everything again with one backend")
        if distance.total < _FEWEST_VECTORS:
            return cls(None, f"give {_FEWEST_VECTORS} or more samples")
        old, new = (found[name, "share"] for name in (OLD_INDEX, NEW_INDEX))
        moved = (
            f"{old.value:.1%} of new queries find another neighbour in the old index, and {new.value:.1%} in a new one"
        )
        if Rate.of(round(old.value * old.total), old.total).low > new.value + 1 / new.total:
            return cls(False, f"{moved}: embed everything again with one backend")
        return cls(True, f"{close}; {moved}")

    def __str__(self) -> str:
        word = {True: "Yes", False: "No", None: "Too few samples to tell"}[self.allowed]
        return f"May its vectors be mixed with the old ones? {word}: {self.reason}."


@dataclass(frozen=True)
class Cost:
    """Each figure is None where the task or the inputs do not give it. The changed answers are the pair's own."""

    accuracy_drop: AccuracyDrop | None = None
    sqnr: float | None = None
    """In decibels, for the output that has the lowest."""
    cosine: float | None = None
    """The mean over samples, for that output."""
    kl: MeanKl | None = None
    top_token_agreement: float | None = None
    mixing: Mixing | None = None

    @classmethod
    def of(cls, answers: AnswerStatistics, noise: "NoiseStatistics", accuracy_drop: AccuracyDrop | None) -> "Cost":
        kl = MeanKl.of(answers.prompt_kls) if answers.prompt_kls else None
        agreement = next((measure.value for measure in answers.measures if measure.name == SAME_TOKEN), None)
        sqnr, cosine = noise.worst
        return cls(accuracy_drop, sqnr, cosine, kl, agreement, Mixing.of(answers.measures))

    def figures(self) -> Iterator[tuple[str, str]]:
        """Names and values, as reports show them."""
        if drop := self.accuracy_drop:
            low, value, high = (f"{100 * share:z.1f}" for share in (drop.low, drop.value, drop.high))
            paired = f"{drop.lost:,} lost and {drop.gained:,} gained, p = {drop.p_value:.2g}"
            yield "drop in accuracy", f"{value} points (95% interval {low} to {high}; {paired})"
        if self.sqnr is not None and self.cosine is not None:
            yield "SQNR", f"{self.sqnr:.1f} dB"
            yield "mean cosine", f"{self.cosine:.4f}"
        if kl := self.kl:
            yield "mean KL divergence", f"{kl.value:.3g} (95% interval {kl.low:.3g} to {kl.high:.3g})"
        if self.top_token_agreement is not None:
            yield "top-token agreement", f"{self.top_token_agreement:.1%}"


class NoiseStatistics:
    """Running totals for the SQNR and cosine of each floating-point output."""

    def __init__(self) -> None:
        self._totals: dict[str, torch.Tensor] = {}

    def add(self, first: trees.Leaves, second: trees.Leaves, rows: int) -> None:
        for path, values in first.items():
            if values.is_floating_point() and values.numel() and values.shape == second[path].shape:
                old, new = (floats.real(side[path]).double().reshape(rows, -1) for side in (first, second))
                finite = old.isfinite() & new.isfinite()
                old, new = old.where(finite, 0), new.where(finite, 0)
                cosines = torch.cosine_similarity(old, new, eps=1e-150).masked_fill((old == new).all(1), 1)
                sums = old.square().sum(), (new - old).square().sum(), cosines.sum(), old.new_tensor(rows)
                self._totals[path] = torch.stack(sums) + self._totals.get(path, 0)

    @property
    def worst(self) -> tuple[float, float] | tuple[None, None]:
        """The lowest SQNR, and that output's mean cosine."""
        found = [
            (float(10 * (signal / noise).log10()) if noise else math.inf, float(cosines / rows))
            for signal, noise, cosines, rows in self._totals.values()
        ]
        return min(found) if found else (None, None)
