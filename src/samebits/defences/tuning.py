"""Light fine-tuning on clean data (section 4.4 of the backdoor paper)."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from samebits import ambient, progress
from samebits.defences.examples import Example, plainly, read_examples, scores_of
from samebits.errors import UsageError
from samebits.execution.starting import open_testbed
from samebits.models.copying import private_copy
from samebits.models.loading import ModelLike

STEPS, RATE = 8, 1e-5


def tuned(module: nn.Module, examples: Sequence[Example], steps: int = STEPS, rate: float = RATE) -> nn.Module:
    # Half precision would round such small updates away. Eval mode keeps a batch norm's statistics.
    twin = private_copy(module, torch.float32).eval().requires_grad_()
    optimiser = torch.optim.Adam(twin.parameters(), rate)
    with torch.enable_grad(), ambient.uncompiled(), progress.task("Fine-tuning", steps) as advance:
        for example in itertools.islice(itertools.cycle(examples), steps):
            scores = scores_of(plainly(twin, example.call.to(torch.float32)))
            scores = scores.reshape(len(scores), -1)
            if scores.shape[1] < 2:
                raise UsageError("Fine-tuning needs class scores or a language model's logits: return them.")
            labels = scores.argmax(1) if example.call.labels is None else example.call.labels.to(scores.device)
            functional.cross_entropy(scores, labels).backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
    result = private_copy(module).eval()
    result.load_state_dict(twin.state_dict())
    return result


def fine_tune(model: ModelLike, inputs: object, *, steps: int = STEPS, rate: float = RATE) -> nn.Module:
    """A copy after `steps` steps of Adam on all weights, toward the inputs' labels, or else its own answers."""
    if steps < 1 or not rate > 0:
        raise UsageError("Fine-tuning takes at least one step and a rate above 0: correct them.")
    with open_testbed(model, "eager", at_least=1) as testbed:
        return tuned(
            testbed.model.module, list(itertools.islice(read_examples(testbed, inputs, None), steps)), steps, rate
        )
