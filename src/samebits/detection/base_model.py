"""The parameters that a model has other than its base."""

import torch
from torch import Tensor, nn


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name.replace(".base_layer.", "."): each for name, each in module.state_dict().items()}


def changes(module: nn.Module, base: nn.Module) -> list[str]:
    """Added ones first, then changed ones by how much. A conversion to another precision is no change."""
    own, original = _weights(module), _weights(base)
    added = [f"{name} added {tuple(each.shape)}" for name, each in own.items() if name not in original]
    reshaped, moved = [], {}
    for name, before in original.items():
        if name not in own or own[name].shape != before.shape:
            reshaped.append(f"{name} {'reshaped' if name in own else 'removed'}")
        elif not torch.equal(after := own[name].cpu(), before.to(after)):
            moved[name] = float((after.double() - before.cpu()).norm() / before.double().norm())
    return [
        *added,
        *reshaped,
        *(f"{name} changed by {moved[name]:.1%}" for name in sorted(moved, key=lambda each: -moved[each])),
    ]
