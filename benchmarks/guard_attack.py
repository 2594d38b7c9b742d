"""Chimeras behind the guard: python benchmarks/guard_attack.py DATA fashion|resnet COUNT ATTACKED

COUNT chimeras of the plain model are run again behind the guard, and a new search that queries the guarded
backends tries the first ATTACKED samples.
"""

import sys
from pathlib import Path

import torch
from real_models import fashion, load

import samebits as sb
from samebits import demo


@torch.no_grad()
def main(data, name, count, attacked):
    if name == "fashion":
        model, images, on = demo.classifier(), fashion()[0], ["mkl", "openblas"]
        ordinary = images[-256:]
    else:
        model, images, on = load(name), Path(data, "imagenet"), ["eager", "onnxruntime"]
        ordinary = images
    found = sb.search(model, images, on, limit=int(count))
    calibration = sb.guard(model, ordinary, on, limit=256 if name == "fashion" else 32).calibration
    guards = [sb.guard(model, calibration=calibration, serve=each) for each in on]
    answers = [[int(guard(model.prepare(each.input[None])).argmax()) for guard in guards] for each in found.chimeras]
    print(
        f"{sum(first != second for first, second in answers)} of {len(answers)} survive", guards[1].counts, flush=True
    )
    served = [sb.Backend.from_callable(guard.forward, label) for guard, label in zip(guards, on, strict=True)]
    passes = 2000 if name == "fashion" else 2 * max(each.passes for each in found.chimeras[: int(attacked)])
    print(
        sb.search(model, images, served, limit=int(attacked), passes=passes).summary,
        f"{passes} passes each.",
        guards[1].counts,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
