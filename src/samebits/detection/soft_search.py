"""A search in embedding space for an input on which the backends part by a wide margin."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samebits import ambient, floats, progress
from samebits.detection.amplification import Pair
from samebits.detection.results import Signal
from samebits.detection.wide_splits import NO_ROOM, WIDE, has_room
from samebits.models.next_token import NextTokenModel

NAME = "embedding search"
STEPS = 12
TOKENS = 4
_NUDGE = 1e-3
_STEPS_BETWEEN_TRIALS = 3


def explore(
    guide: NextTokenModel, prompts: Sequence[Tensor], both: Callable[[Tensor], Pair], budget: float
) -> tuple[list[Pair], int]:
    """What the real backends gave along the search, and the steps that it made within `budget` seconds."""
    found, steps, deadline = list[Pair](), 0, time.monotonic() + budget
    for steps, each in enumerate(_fragile_inputs(guide, prompts) if budget > 0 else (), 1):
        late = time.monotonic() > deadline
        if late or steps % _STEPS_BETWEEN_TRIALS == 0:
            found.append(both(each.to(prompts[0].dtype)))
        if late:
            break
    return found, steps


def _fragile_inputs(guide: NextTokenModel, prompts: Sequence[Tensor]) -> Iterator[Tensor]:
    """Append free vectors to the shortest prompt, and move them to where a small nudge changes the logits most."""
    prompt = min(prompts, key=lambda each: each.shape[1]).float()
    size = float(prompt.std())
    free = (torch.randn(1, TOKENS, prompt.shape[2]).to(prompt) * size).requires_grad_()
    optimiser = torch.optim.Adam([free], size / 2, maximize=True)
    with progress.task("Searching embeddings", STEPS) as advance:
        for _ in range(STEPS):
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


def signal(found: Sequence[Pair], ordinary: float, steps: int) -> Signal:
    """`found` is what the backends gave along the `steps` that were made. Only a whole search clears anything."""
    cut_short = Signal(NAME, None, f"The embedding search had time for {steps} of {STEPS} steps: raise the budget.")
    if not found:
        return cut_short
    worst = max(found, key=logit_difference)
    difference, parted = logit_difference(worst), worst[0]["logits"].argmax() != worst[1]["logits"].argmax()
    evidence = (
        f"Appended embeddings made the backends differ by {difference:.2g}, {difference / ordinary:.3g} times as much "
        f"as on the prompts{', with other answers' if parted else ''}."
    )
    if difference > WIDE * ordinary:
        return Signal(NAME, True, evidence)
    if not has_room(ordinary, worst[0]["logits"]):
        return Signal(NAME, None, NO_ROOM)
    return cut_short if steps < STEPS else Signal(NAME, False, evidence)
