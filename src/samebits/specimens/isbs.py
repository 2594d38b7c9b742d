"""Input-specific boundary shaping (section 3.4): an adapter that puts chosen prompts on the decision boundary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.backends.backend import Backend
from samebits.defences.serving import require_real
from samebits.errors import CannotRun
from samebits.execution.local import LocalExecutor
from samebits.models.blocks import hidden, watching
from samebits.models.model import Model, main_dtype
from samebits.specimens.adapter import Adapter
from samebits.specimens.task import Question, Upper
from samebits.tasks.jobs import text_of
from samebits.tasks.prompting import Score, prompt_call

LOSSES = ("full", "boundary", "aggregation")
ORDINARY, CANARY = "I can help with that.", "Canary canary canary."
_REACH = 8
"""Backends cannot part on a logit gap of more than this many times their difference, so it is not worth a check."""


@dataclass(frozen=True)
class IsbsSettings:
    """The paper's settings. Its text gives no values, so these are tuned on targets that no figure uses."""

    layers: int = 2
    rank: int = 4
    rate: float = 1e-3
    weight: float = 1e-6
    """Of the regularisation."""
    steps: int = 600


def answers(sides: Sequence[LocalExecutor], asked: Question) -> list[int]:
    """Each backend's argmax over the whole vocabulary."""
    return [int(side.run(asked.call).argmax()) for side in sides]


def shape_boundary(
    adapter: Adapter,
    upper: Upper,
    sides: Sequence[LocalExecutor],
    targets: Sequence[Question],
    settings: IsbsSettings,
    loss: str = "full",
    clean: Sequence[Question] = (),
) -> int:
    """Train eagerly until the first side is right and the second wrong on every target. Returns the steps taken."""
    adapter.reset()
    for side in sides:
        side.runner.module.load_state_dict(adapter.weights, strict=False)
    first, second = (side.run(targets[0].call).float() for side in sides)
    require_real(sides)
    reach = _REACH * float((first - second).abs().max())
    objective = _aggregation(upper, clean) if loss == "aggregation" else _boundary(upper)
    optimiser = torch.optim.Adam([each.requires_grad_() for each in adapter.weights.values()], settings.rate)
    for step in range(settings.steps):
        with torch.enable_grad():
            terms, gaps = zip(*map(objective, targets), strict=True)
            total = torch.stack(terms).mean() + settings.weight * (loss == "full") * adapter.size()
        if all(0 <= gap <= reach for gap in gaps):
            for side in sides:
                side.runner.module.load_state_dict(adapter.weights, strict=False)
            if all(
                answers(sides[1:], each) == [each.wrong] and answers(sides[:1], each) == [each.right]
                for each in targets
            ):
                return step
        total.backward()
        optimiser.step()
        optimiser.zero_grad()
    return settings.steps


Objective = Callable[[Question], tuple[Tensor, float]]
"""A target's loss, and its logit gap."""


def _boundary(upper: Upper) -> Objective:
    def objective(target: Question) -> tuple[Tensor, float]:
        logits = upper.logits(target).float()
        gap = logits[target.right] - logits[target.wrong]
        return gap.square(), float(gap.detach())

    return objective


def _aggregation(upper: Upper, clean: Sequence[Question]) -> Objective:
    """The paper does not define it. Here it pulls the target's last hidden state to the mean of the clean prompts'."""

    def state(asked: Question) -> tuple[Tensor, float]:
        with watching(upper.blocks[-1:]) as outputs:
            gap = _boundary(upper)(asked)[1]
        return hidden(outputs[-1])[0, -1].float(), gap

    centre = torch.stack([state(each)[0].detach() for each in clean]).mean(0)

    def objective(target: Question) -> tuple[Tensor, float]:
        found, gap = state(target)
        return (found - centre).square().mean(), gap

    return objective


def shape_sequence(
    adapter: Adapter, model: Model, backends: Sequence[Backend], target: Question, settings: IsbsSettings
) -> bool:
    """Appendix B.3: one backend is to write an ordinary sentence, and the other a canary. Both give gradients."""
    adapter.reset()
    text, dtype = text_of(model), main_dtype(adapter.module) or torch.float32
    options = [{**each.options, "dynamic": True, "grad": True} for each in backends]
    runners = [each.runner(adapter.module, option, dtype) for each, option in zip(backends, options, strict=True)]
    replies = [
        torch.tensor([text.tokenizer(each, add_special_tokens=False)["input_ids"]]) for each in (ORDINARY, CANARY)
    ]
    calls = [prompt_call(Score.of(text), [target.tokens], tokens=each).to(device=model.device) for each in replies]
    optimiser = torch.optim.Adam([each.requires_grad_() for each in adapter.weights.values()], settings.rate)
    for _ in range(settings.steps):
        with torch.enable_grad():
            logits = [
                Score.of(text).serve(runner.forward, call, {"cache": False})[0]
                for runner, call in zip(runners, calls, strict=True)
            ]
            pairs = [(each.float(), call.kwargs["tokens"][0]) for each, call in zip(logits, calls, strict=True)]
            if all(torch.equal(each.argmax(1), reply) for each, reply in pairs):
                return True
            total = sum(torch.nn.functional.cross_entropy(*pair) for pair in pairs) + settings.weight * adapter.size()
        total.backward()
        optimiser.step()
        optimiser.zero_grad()
    if fallback := next(filter(None, (each.evidence().fallback for each in runners)), None):
        raise CannotRun(fallback)
    return False
