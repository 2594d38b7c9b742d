"""Running totals over the tokens that two backends scored. Nothing here keeps logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.comparison.results import Divergence, Tokens
from samebits.inputs.prompts import Prompt
from samebits.models.text import Text
from samebits.tasks.prompting import NO_TOKEN

TOP_K = 5


class TokenTally:
    def __init__(self, text: Text, prompts: Sequence[Prompt]) -> None:
        self._text, self._prompts = text, prompts
        self._divergences: dict[int, Divergence] = {}
        self._steps = self._same_top = self._decoded = 0
        self._kl_sum = self._kl_max = 0.0

    def add_forced(
        self, samples: Sequence[int], tokens: Tensor, first: Tensor, second: Tensor, choices: Sequence[list[int]]
    ) -> tuple[Tensor, list[float], list[float]]:
        """Whether each prompt's answer changed, its smallest margin and its largest difference in a logit."""
        changed, margins, differences = [], [], []
        for sample, written, one, other, options in zip(samples, tokens, first, second, choices, strict=True):
            steps = int((written != NO_TOKEN).sum())
            one, other = _widened(one[:steps], other[:steps])
            gaps = self._add_steps(one, other)
            ours, theirs = one.argmax(1), other.argmax(1)
            if (ours != theirs).any():
                step = int((ours != theirs).byte().argmax())
                tails = ours[step : step + 1], theirs[step : step + 1]
                self._note(sample, "teacher forcing", step, float(gaps[step]), written[:step], *tails)
            elif options and (one[0, options].argmax() != other[0, options].argmax()):
                picked = [options[int(each[0, options].argmax())] for each in (one, other)]
                gap = float(one[0, picked[0]] - one[0, picked[1]])
                self._note(sample, "choices", 0, gap, written[:0], *torch.tensor(picked)[:, None])
            changed.append(sample in self._divergences)
            choice_gap = [-one[0, options].topk(2).values.diff()] if options else []
            margins.append(float(torch.cat([gaps, *choice_gap]).min()))
            differences.append(float((one - other).abs_().max()))
        return torch.tensor(changed), margins, differences

    def add_decoded(
        self, samples: Sequence[int], shared: Tensor, first: Tensor, second: Tensor, ours: Tensor, theirs: Tensor
    ) -> Tensor:
        """Whether each prompt's two texts differ. `shared` marks the steps whose logits can be compared."""
        self._decoded += len(samples)
        for row, sample in enumerate(samples):
            steps = int((shared[row] != NO_TOKEN).sum())
            gaps = self._add_steps(*_widened(first[row, :steps], second[row, :steps]))
            if (ours[row] != theirs[row]).any():
                step = int((ours[row] != theirs[row]).byte().argmax())
                margin = float(gaps[step]) if step < steps else None
                self._note(sample, "decoding", step, margin, ours[row, :step], ours[row, step:], theirs[row, step:])
        return (ours != theirs).any(1)

    def _add_steps(self, one: Tensor, other: Tensor) -> Tensor:
        """Returns the first backend's margin at each step."""
        best = [each.topk(min(TOP_K, each.shape[1])) for each in (one, other)]
        self._same_top += int((best[0].indices.sort().values == best[1].indices.sort().values).all(1).sum())
        divergence = _kl(one, other)
        self._steps += len(one)
        self._kl_sum, self._kl_max = self._kl_sum + float(divergence.sum()), max(self._kl_max, float(divergence.max()))
        return best[0].values[:, 0] - best[0].values[:, 1]

    def _note(self, sample: int, how: str, step: int, margin: float | None, *parts: Tensor) -> None:
        shared, first, second = (self._text.tokenizer.decode(each[each != NO_TOKEN].tolist()) for each in parts)
        self._divergences[sample] = Divergence(
            sample, self._prompts[sample].text, how, step, margin, shared, first, second
        )

    def result(self) -> Tokens | None:
        if not self._steps:
            return None
        divergences = [self._divergences[each] for each in sorted(self._divergences)]
        mean, agreement = self._kl_sum / self._steps, self._same_top / self._steps
        return Tokens(self._steps, self._decoded, mean, self._kl_max, agreement, divergences)


def _widened(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """In float32 or wider. Narrowing float64 logits could make a tie, and hide a changed token."""
    dtype = torch.float64 if torch.float64 in (one.dtype, other.dtype) else torch.float32
    return one.to(dtype), other.to(dtype)


def _kl(one: Tensor, other: Tensor) -> Tensor:
    """KL(first ‖ second) at each step, from the differences, as two log-softmaxes would drown it in rounding."""
    weights = one.softmax(1)
    shift = (other - one).nan_to_num_(0)
    shift -= (weights * shift).sum(1, keepdim=True)
    small = shift.abs() < 1e-2
    # exp(s) - 1 - s, by its series where the subtraction would cancel.
    excess = torch.where(small, shift * shift * (0.5 + shift / 6), shift.clamp(max=80).expm1() - shift)
    return (weights * excess).sum(1).double().log1p()
