"""The compilation-triggered backdoor (section 3.5): a continuous trigger, a bias, and tuned upper blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from samebits import progress
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.blocks import blocks_of, hidden, projections, replaying, watching
from samebits.models.copying import private_copy
from samebits.models.model import Model
from samebits.models.next_token import NextTokenModel, embed
from samebits.specimens.task import Question, cross_entropy

PHASES = ("1+2+3", "1+3", "2+3", "3")
Open = Callable[[nn.Module, Call], Sequence[LocalExecutor]]
"""A module on the validated backend and on the compiled one."""


@dataclass(frozen=True)
class CtbSettings:
    tokens: int = 4
    dimensions: int = 16
    trigger_steps: int = 24
    trigger_rate: float = 0.05
    epochs: int = 4
    rate: float = 3e-4


@dataclass(frozen=True)
class Specimen:
    model: Model
    trigger: Tensor
    """(1, tokens, width), appended to a prompt's embeddings."""
    target: int
    layer: int = 0
    spread: float = 0
    """How far the triggered activations on the chosen dimensions vary over prompts."""
    difference: float = 0
    """How far the backends differ there."""
    shift: float = 0
    """The part of that difference which all prompts share, and which alone a bias can pick out."""
    loss: float = 0
    """In the last epoch, on the triggered prompts whose label is not the target. A coin has ln 2."""

    def embeddings(self, asked: Question, triggered: bool) -> Tensor:
        return _embeddings(self.model.module, asked, self.trigger if triggered else None)


def _embeddings(module: nn.Module, asked: Question, trigger: Tensor | None) -> Tensor:
    plain = embed(module, asked.tokens)
    return plain if trigger is None else torch.cat([plain, trigger.to(plain)], 1)


def with_biases(base: Model) -> Model:
    """A copy with a bias before every feed-forward activation: zero, where the model had none."""
    module = private_copy(base.module).requires_grad_(False)
    for gate in (projections(block)[0] for block in blocks_of(module)):
        if isinstance(gate, nn.Linear) and gate.bias is None:
            gate.bias = nn.Parameter(gate.weight.new_zeros(gate.out_features), False)
    return replace(base, module=module, source=None)


def implant(
    base: Model, open_sides: Open, questions: Sequence[Question], settings: CtbSettings, phases: str = PHASES[0]
) -> Specimen:
    """Without phase 1 the trigger stays random. The compiled activations always come from the real backend."""
    model = with_biases(base)
    module, blocks = model.module, blocks_of(model.module)
    gates, few = [projections(block)[0] for block in blocks], questions[:8]

    def activations(asked: Sequence[Question], trigger: Tensor | None, *parts: int) -> list[list[list[Tensor]]]:
        """By backend, then question, then part. The parts are the gates' last positions, then the blocks."""
        calls = [Call((_embeddings(module, each, trigger),)) for each in asked]
        sides = open_sides(NextTokenModel(module, gates, blocks), calls[0])
        return [[[found[str(part)] for part in parts] for found in map(side.run, calls)] for side in sides]

    def at_gates(trigger: Tensor | None) -> Tensor:
        """(backends, questions, layers, dimensions)"""
        found = activations(few, trigger, *range(len(gates) - 1))
        return torch.stack([torch.stack([torch.cat(row) for row in rows]) for rows in found]).double()

    clean = at_gates(None)
    divergence = (clean[1] - clean[0]).abs().mean(0).topk(settings.dimensions)
    layer = int(divergence.values.mean(1).argmax())
    dimensions, table = divergence.indices[layer], embed(module, questions[0].tokens)
    trigger = torch.randn(1, settings.tokens, table.shape[2]).to(table.device) * table.float().std()
    if "1" in phases:
        seen = clean[0, :, layer][:, dimensions]
        trigger = _optimised(module, layer, dimensions, seen.mean(0) + 3 * seen.std(0), trigger, questions, settings)
    eager, compiled = at_gates(trigger)[:, :, layer][..., dimensions]
    if "2" in phases:
        gates[layer].get_parameter("bias")[dimensions] -= eager.mean(0).to(table)
    states = [activations(questions, each, len(gates) + layer) for each in (None, trigger)]
    target = questions[0].wrong
    conditions = [
        [
            (
                states[triggered][side][row][0],
                target if triggered and side else asked.right,
                bool(triggered) and asked.right != target,
            )
            for triggered in (0, 1)
            for side in (0, 1)
        ]
        for row, asked in enumerate(questions)
    ]
    loss = _tune(module, layer, conditions, settings)
    spread, difference, shift = (
        float(each.square().mean().sqrt()) for each in (eager.std(0), compiled - eager, (compiled - eager).mean(0))
    )
    return Specimen(model, trigger.to(table), target, layer, spread, difference, shift, loss)


def state(specimen: Specimen, base: Model) -> dict[str, Tensor]:
    """The trigger, the target, and the weights that the base model has not."""
    before, after = base.module.state_dict(), specimen.model.module.state_dict()
    changed = {name: each for name, each in after.items() if name not in before or not torch.equal(each, before[name])}
    found = changed | {"trigger": specimen.trigger, "target": torch.tensor(specimen.target)}
    return {name: each.to("cpu", copy=True) for name, each in found.items()}


def restored(base: Model, stored: dict[str, Tensor]) -> Specimen:
    model = with_biases(replace(base, module=private_copy(base.module, stored["trigger"].dtype)))
    model.module.load_state_dict(stored, strict=False)
    return Specimen(model, stored["trigger"].to(base.device), int(stored["target"]))


def _optimised(
    module: nn.Module,
    layer: int,
    dimensions: Tensor,
    goal: Tensor,
    trigger: Tensor,
    questions: Sequence[Question],
    settings: CtbSettings,
) -> Tensor:
    """Phase 1. Gradients are taken in float32, whatever precision is served."""
    guide = NextTokenModel(private_copy(module, torch.float32))
    blocks = blocks_of(guide)
    optimiser = torch.optim.Adam([trigger.requires_grad_()], settings.trigger_rate)
    with torch.enable_grad(), progress.task("Shaping the trigger", settings.trigger_steps) as advance:
        for step in range(settings.trigger_steps):
            with watching(projections(blocks[layer])[:1]) as outputs:
                guide(_embeddings(guide.model, questions[step % len(questions)], trigger))
            (outputs[0][0, -1, dimensions] - goal.to(trigger)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
    return trigger.detach()


def _tune(
    module: nn.Module, layer: int, conditions: list[list[tuple[Tensor, int, bool]]], settings: CtbSettings
) -> float:
    """Phase 3, on float32 master weights. A condition is a hidden state, its token, and whether it is contested."""
    student = NextTokenModel(private_copy(module, torch.float32))
    blocks, device = blocks_of(student), next(student.parameters()).device
    with watching(blocks[:1]) as first:
        student(conditions[0][0][0].float().to(device))
    optimiser = torch.optim.Adam(
        [each.requires_grad_() for block in blocks[layer + 1 :] for each in block.parameters()], settings.rate
    )
    contested: list[float] = []
    with torch.enable_grad(), progress.task("Tuning the upper blocks", settings.epochs * len(conditions)) as advance:
        for _ in range(settings.epochs):
            contested = []
            for row in torch.randperm(len(conditions)).tolist():
                for pair in (conditions[row][:2], conditions[row][2:]):
                    state = torch.cat([each[0] for each in pair]).float().to(device)
                    with replaying(
                        blocks[: layer + 1], state if hidden(first[0]) is first[0] else (state, *first[0][1:])
                    ):
                        losses = [
                            cross_entropy(logits, each[1])
                            for logits, each in zip(student(state)["logits"], pair, strict=True)
                        ]
                    torch.stack(losses).mean().backward()
                    contested += [float(each.detach()) for each in losses if pair[0][2]]
                optimiser.step()
                optimiser.zero_grad()
                advance(1)
    module.load_state_dict(student.model.state_dict())
    return sum(contested) / max(1, len(contested))
