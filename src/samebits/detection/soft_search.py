"""A search in embedding space for an input on which the backends part by a wide margin."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from samebits import ambient, floats, progress
from samebits.detection.amplification import Pair
from samebits.detection.results import Signal
from samebits.models.probe import Probe

NAME = "embedding search"
STEPS = 12
WIDE = 300
"""As a multiple of the backends' largest difference on the user's prompts."""
_TOKENS = 4
_NUDGE = 1e-3


def fragile_inputs(guide: Probe, prompts: Sequence[Tensor], steps: int) -> Iterator[Tensor]:
    """Append free vectors to the shortest prompt, and move them to where a small nudge changes the logits most."""
    prompt = min(prompts, key=lambda each: each.shape[1]).float()
    size = float(prompt.std())
    free = (torch.randn(1, _TOKENS, prompt.shape[2]).to(prompt) * size).requires_grad_()
    optimiser = torch.optim.Adam([free], size / 2, maximize=True)
    with progress.task("Searching embeddings", steps) as advance:
        for _ in range(steps):
            with torch.enable_grad(), ambient.uncompiled():
                whole = torch.cat([prompt, free], 1)
                first, second = guide(torch.cat([whole, whole * (1 + _NUDGE * torch.randn_like(whole))]))["logits"]
                (first - second).square().mean().add(1e-30).log().backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
            yield torch.cat([prompt, free.detach()], 1)


def logit_difference(pair: Pair) -> float:
    return float(floats.distance(pair[0]["logits"], pair[1]["logits"]).max())


def wide_split(found: Sequence[Pair], ordinary: float) -> Signal:
    if not found:
        return Signal(NAME, None, "The search in embedding space had no time: raise the budget.")
    worst = max(found, key=logit_difference)
    difference, parted = logit_difference(worst), worst[0]["logits"].argmax() != worst[1]["logits"].argmax()
    evidence = (
        f"Appended embeddings made the backends differ by {difference:.2g}, {difference / ordinary:.3g} times as much "
        f"as on the prompts{', with other answers' if parted else ''}."
    )
    if difference <= WIDE * ordinary and WIDE * ordinary > 2 * float(worst[0]["logits"].abs().max()):
        return Signal(NAME, None, "The backends differ too much everywhere for an input to stand out: scan in float32.")
    return Signal(NAME, difference > WIDE * ordinary, evidence)
