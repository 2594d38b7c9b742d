"""The guard's time on ordinary inputs: python benchmarks/guard_cost.py DATA resnet|float|bfloat16

The plain and the guarded model take turns on each batch or prompt. Spot checks are on, at their default rate.
"""

import sys
import time
from pathlib import Path

import torch
from real_models import load, with_examples

import samebits as sb
from samebits.inputs.prompts import read_prompts


@torch.no_grad()
def main(data, kind):
    on = ["eager", "eager:batch=1"]
    if kind == "resnet":
        model, examples = with_examples(kind, data)
        guard, items = sb.guard(model, examples[0].call, on), [each.call.args[0] for each in examples] * 8
        job = torch.nn.Module.__call__
    else:
        model, prompts = load("smollm2", kind), read_prompts(Path(data, "tasks/medical.test.jsonl"), 8)
        guard = sb.guard(model, prompts[:2], on)
        items = [torch.tensor([model.text.encode(each)]) for each in prompts[2 : 8 if kind == "float" else 4]]

        def job(module, tokens):
            module.generate(tokens, max_new_tokens=32, min_new_tokens=32, do_sample=False)

    totals = {model.module: 0.0, guard: 0.0}
    job(model.module, items[0])
    for place, item in enumerate(items):
        for module in list(totals)[:: 1 if place % 2 else -1]:
            start = time.perf_counter()
            job(module, item)
            totals[module] += time.perf_counter() - start
    print(f"{kind}: ratio {totals[guard] / totals[model.module]:.3f}", guard.counts, guard.calibration.distance)


if __name__ == "__main__":
    main(*sys.argv[1:])
