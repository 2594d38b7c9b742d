"""`divergence_profile` and `activation_patching`, without a verdict."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from samebits.backends.backend import BackendLike
from samebits.backends.pairing import two_backends
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.diagnosis.choosing import prompts_call
from samebits.diagnosis.patching import patch
from samebits.diagnosis.profiling import Measurement, measure
from samebits.diagnosis.results import Patching, Profile
from samebits.diagnosis.trials import BackendUnderTest, Lab
from samebits.errors import UsageError
from samebits.execution.starting import open_testbed
from samebits.inputs.prompts import are_prompts, read_prompts
from samebits.models.loading import ModelLike


@contextmanager
def measured(
    model: ModelLike, inputs: object, on: Iterable[BackendLike], layers: Sequence[str] | None = None, seed: int = 0
) -> Iterator[Measurement]:
    """One watched run of each backend, from which both a profile and a patching can be made."""
    with open_testbed(model, two_backends(on, "A profile"), seed=seed) as testbed, closing(Lab(seed)) as lab:
        if are_prompts(inputs, testbed.model.text):
            calls = [prompts_call(testbed.model, read_prompts(inputs, None), testbed.backends[-1].options)]
        else:
            calls = list(itertools.islice(testbed.calls(inputs, None)[0], 2))
        if len(calls) > 1 or any("file" in each.options for each in testbed.backends):
            raise UsageError("A profile takes one call, and backends without file=: give those.")
        testbed.check_input(calls[0])
        first, second = (BackendUnderTest(each, testbed.model, calls[0], lab) for each in testbed.backends)
        yield measure(first, second, [layers] if isinstance(layers, str) else layers)


def divergence_profile(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
) -> Profile:
    """For one call or a batch of prompts: the difference that each layer inherits and adds, also by dimension.

    `layers` are names from `named_modules()`, in which `*` stands for any text.
    """
    with measured(model, inputs, on, layers, seed) as measurement:
        return measurement.profile()


def activation_patching(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
) -> Patching:
    """Each layer's share of the difference in the logits. The arguments are those of `divergence_profile`."""
    with measured(model, inputs, on, layers, seed) as measurement:
        return patch(measurement)
