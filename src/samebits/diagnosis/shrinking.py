"""Cut a faulty part's tensors down, for a script that a person can read."""

import torch
from torch import Tensor, nn

from samebits.diagnosis.tapping import light_copy
from samebits.diagnosis.trials import BackendUnderTest, Part
from samebits.diagnosis.visits import run_plainly

SMALL = 600
"""Elements in all. A part with no more than this stays as it is."""
_Cuts = dict[int, slice]
"""For each length of an axis, what stays of it. Axes of one length are cut alike, so that they still fit."""


def _tensors(part: Part) -> list[Tensor]:
    return [*part.call.tensors.values(), *part.module.parameters(), *part.module.buffers()]


def _elements(part: Part) -> int:
    return sum(map(torch.numel, _tensors(part)))


def _cut(part: Part, cuts: _Cuts) -> Part | None:
    """None if eager PyTorch refuses the smaller tensors."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor.detach()[tuple(cuts.get(size, slice(None)) for size in tensor.shape)].clone()

    module = light_copy(part.module)
    for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        smaller = cut(weight)
        setattr(
            module, name, nn.Parameter(smaller, weight.requires_grad) if isinstance(weight, nn.Parameter) else smaller
        )
    try:
        run_plainly(light_copy(module), call := part.call.map(cut))
    except Exception:
        return None
    return Part(module, call)


def _candidates(part: Part) -> list[Part]:
    lengths = sorted({size for each in _tensors(part) for size in each.shape if size > 2}, reverse=True)
    found = []
    for keep in (2, 4, 8, 16):
        cuts: _Cuts = {}
        for length in lengths:
            if length > keep and _cut(part, cuts | {length: slice(keep)}):
                cuts[length] = slice(keep)
        found.append(cuts)
    # The fault may need one odd row, wherever that lies.
    found += [{size: half} for size in lengths[:3] for half in (slice(-(-size // 2)), slice(size // 2, None))]
    return sorted(filter(None, (_cut(part, cuts) for cuts in found if cuts)), key=_elements)


def shrunk(subject: BackendUnderTest, part: Part, rounds: int = 4) -> Part:
    """The smallest form found that showed the fault alone."""
    smallest = part
    for _ in range(rounds):
        candidates = _candidates(smallest) if _elements(smallest) > SMALL else []
        if candidates and subject.trial(candidates[0]).fault:
            smallest = candidates[0]
        elif (places := subject.faulty(candidates[1:], most=1)) and subject.trial(candidates[1 + places[0]]).fault:
            smallest = candidates[1 + places[0]]
        else:
            break
    return smallest
