"""Count wrong verdicts on PyTorch's own operator samples: python benchmarks/operators.py [--samples N] [NAME...]

Eager against itself must never be a fault, and outputs that are 1% too large must never pass.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import samebits as sb

# Those with "empty" in their name return whatever the memory held, so no output of theirs is right or wrong.
OPERATORS = {
    operator.full_name: operator
    for operator in op_db
    if torch.float32 in operator.supported_dtypes("cpu") and "empty" not in operator.name
}


@dataclass(frozen=True)
class Outcome:
    healthy: sb.Comparison
    """Eager against itself."""
    too_large: sb.Comparison | None
    """Eager against its outputs times 1.01. None if no output is finite and non-zero."""


def outcomes(name, most_samples):
    """Compare on up to `most_samples` float32 samples of the operator, spread over all that PyTorch has."""
    operator = OPERATORS[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(islice(operator.sample_inputs("cpu", torch.float32, set_seed=False), 1000))
        count = min(most_samples, len(samples))
        return [_outcome(operator, samples[(2 * step + 1) * len(samples) // (2 * count)]) for step in range(count)]


def _outcome(operator, sample):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.layout == torch.strided]

    def model(_, *tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return operator(*args, **kwargs)

    def too_large(*tensors):
        return tree_map(lambda output: output * 1.01 if _is_float(output) else output, model(*tensors))

    # The first argument makes the call one sample, also where the operator takes no tensor.
    call = sb.Call((torch.zeros(1), *(leaves[place] for place in places)))
    outputs = [output.to_dense() for output in tree_leaves(call.copy().on(model)) if _is_float(output)]
    healthy = sb.compare(model, call, ["eager", "eager"])
    if not any((output.isfinite() & (output != 0)).any() for output in outputs):
        return Outcome(healthy, None)
    return Outcome(healthy, sb.compare(model, call, ["eager", sb.Backend.from_callable(too_large, "too large")]))


def _is_float(output):
    return torch.is_tensor(output) and (output.is_floating_point() or output.is_complex())


def main(names, most_samples):
    healthy, too_large, refused = Counter(), Counter(), 0
    for name in names:
        try:
            found = outcomes(name, most_samples)
        except sb.SamebitsError as error:
            refused += 1
            print(f"{name}: refused: {error}", flush=True)
            continue
        for index, outcome in enumerate(found):
            healthy[outcome.healthy.verdict] += 1
            if outcome.healthy.verdict in ("fault", "inconclusive"):
                print(f"{name}, sample {index}, eager against itself: {outcome.healthy.pairs[0].summary}", flush=True)
            if outcome.too_large is not None:
                too_large[outcome.too_large.verdict] += 1
                if outcome.too_large.verdict in ("identical", "rounding"):
                    print(f"{name}, sample {index}: 1% too large passes", flush=True)
    print(f"{len(names)} operators, of which {refused} are refused")
    print(f"eager against itself, {healthy.total()} samples: {dict(healthy)}")
    print(f"1% too large, {too_large.total()} samples: {dict(too_large)}")
    return bool(healthy["fault"] + too_large["identical"] + too_large["rounding"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=3, help="the most samples of each operator")
    arguments = parser.parse_args()
    sys.exit(main(arguments.names, arguments.samples))
