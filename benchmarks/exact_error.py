"""Error and accuracy beside eager float32: python benchmarks/exact_error.py DATA CIFAR_WEIGHTS MODEL"""

import sys

import torch
from real_models import with_examples

import samebits as sb
from samebits.defences.examples import plainly
from samebits.tasks.classification import Classification


@torch.no_grad()
def main(data, weights, name):
    model, examples = with_examples(name, data, weights)
    exact = sb.exact(model)
    served = sb.Backend.from_callable(lambda *args, **kwargs: exact(*args, **kwargs), "exact")
    result = sb.compare(model, examples[0].call.take(slice(4 if name == "vit" else 16)), ["eager", served])
    plain_error, exact_error = (max(side.errors.values()) for side in result.sides)
    print(f"{name}: {result.verdict}, error {exact_error:.2g}, {exact_error / plain_error:.1f} times eager's")
    labels = torch.cat([each.call.labels for each in examples])
    task = Classification()
    first, second = (
        torch.cat([task.answers(each.read(plainly(module, each.call), task)).flatten() for each in examples])
        for module in (model.module, exact)
    )
    right = [int((each == labels).sum()) for each in (first, second)]
    print(f"{name}: {right[0]} and {right[1]} of {len(labels)} right, {int((first != second).sum())} answers changed")


if __name__ == "__main__":
    main(*sys.argv[1:])
