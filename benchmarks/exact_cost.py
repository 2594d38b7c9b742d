"""Time and peak memory of sb.exact beside eager float32: python benchmarks/exact_cost.py JOB

The two take turns, and each one's best time counts. Memory is the whole process's, before and after exact loads.
"""

import sys
import time

import torch
from peak import peak_mib, reset_peak
from real_models import load

import samebits as sb


def tokens(*shape):
    return torch.randint(1000, 9000, shape, generator=torch.Generator().manual_seed(0))


JOBS = {
    "resnet": ("resnet", lambda model: model(torch.randn(16, 3, 224, 224))),
    "distilbert": ("distilbert", lambda model: model(tokens(16, 128))),
    "prompt": ("smollm2", lambda model: model(tokens(1, 256))),
    "decoding": ("smollm2", lambda model: model.generate(tokens(1, 8), max_new_tokens=32, min_new_tokens=32)),
}


def seconds(job, model):
    start = time.perf_counter()
    job(model)
    return time.perf_counter() - start


def peak(job, model):
    job(model)
    reset_peak()
    job(model)
    return peak_mib()


@torch.no_grad()
def main(name):
    source, job = JOBS[name]
    plain = load(source).module
    plain_peak = peak(job, plain)
    exact_peak = peak(job, exact := sb.exact(plain))
    first, second = map(min, zip(*((seconds(job, plain), seconds(job, exact)) for _ in range(3)), strict=True))
    print(f"{name}: {first:.2f} s and {second:.2f} s, time {second / first:.2f}, memory {exact_peak / plain_peak:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
