"""Count wrong verdicts on PyTorch's own operator samples: python benchmarks/operators.py [--samples N] [NAME...]

Eager against itself must never be a fault, and outputs that are 1% too large must never pass. The script exits
with 1 otherwise, as it does on the cast to bfloat16, where 1% is about one rounding.
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

import samebits as sb

# "empty" returns whatever the memory held, "jiterator" needs a GPU, and "partial_views" reads outside its argument.
LEFT_OUT = ("empty", "jiterator", "partial_views")
OPERATORS = {
    operator.full_name: operator
    for operator in op_db
    if torch.float32 in operator.supported_dtypes("cpu") and not any(part in operator.full_name for part in LEFT_OUT)
}


def is_float(output):
    return output is not None and torch.as_tensor(output).dtype.to_real().is_floating_point


def as_model(operator, sample):
    """The operator as a function of the sample's tensors, and the call that gives it those."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.layout == torch.strided]

    def model(_, *tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return tree_map_only(torch.Tensor, torch.Tensor.to_dense, operator(*args, **kwargs))

    # The first argument makes the call one sample, also where the operator takes no tensor.
    return model, sb.Call((torch.zeros(1), *(leaves[place] for place in places)))


def cases(operator, most):
    """Up to `most` of the float32 samples that give a finite number, spread evenly, as (model, call, outputs)."""
    torch.manual_seed(0)
    found = []
    for sample in operator.sample_inputs("cpu", torch.float32, set_seed=False):
        model, call = as_model(operator, sample)
        outputs = [torch.as_tensor(leaf) for leaf in tree_leaves(call.copy().on(model)) if leaf is not None]
        if any(output.isfinite().any() for output in outputs):
            found.append((model, call, outputs))
    count = min(most, len(found))
    return [found[(2 * step + 1) * len(found) // (2 * count)] for step in range(count)]


def too_large(model):
    def served(*tensors):
        return tree_map(lambda output: output * 1.01 if is_float(output) else output, model(*tensors))

    return sb.Backend.from_callable(served, "too large")


def check(name, most_samples, healthy, planted):
    """Count this operator's verdicts into the two counters, and print each one that is not right."""
    for index, (model, call, outputs) in enumerate(cases(OPERATORS[name], most_samples)):
        result = sb.compare(model, call, ["eager", "eager"])
        healthy[result.verdict] += 1
        if result.verdict in ("fault", "inconclusive"):
            print(f"{name}, sample {index}, eager against itself: {result.pairs[0].summary}", flush=True)
        if any(is_float(output) and (output.isfinite() & (output != 0)).any() for output in outputs):
            verdict = sb.compare(model, call, ["eager", too_large(model)]).verdict
            planted[verdict] += 1
            if verdict != "fault":
                print(f"{name}, sample {index}, 1% too large: {verdict}", flush=True)


def main(names, most_samples):
    healthy, planted = Counter(), Counter()
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            check(name, most_samples, healthy, planted)
    print(f"{len(names)} operators")
    print(f"eager against itself, {healthy.total()} samples: {dict(healthy)}")
    print(f"1% too large, {planted.total()} samples: {dict(planted)}")
    return bool(healthy["fault"] + planted["identical"] + planted["rounding"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=3, help="the most samples of each operator")
    arguments = parser.parse_args()
    sys.exit(main(arguments.names, arguments.samples))
