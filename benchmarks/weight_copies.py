"""The memory that a comparison adds to a 1 GiB float32 model, in copies of its weights.

python benchmarks/weight_copies.py [BACKEND...]
"""

import resource
import sys

import torch
from torch import nn

import samebits as sb


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(on):
    # A small comparison first, so that what the libraries load is not counted.
    sb.compare(nn.Linear(64, 64).eval(), torch.randn(4, 64), on)
    model = nn.Sequential(*(part for _ in range(16) for part in (nn.Linear(4096, 4096), nn.GELU()))).eval()
    inputs, weights = torch.randn(32, 4096), sum(weight.nbytes for weight in model.parameters())
    with torch.no_grad():
        model(inputs)
    before = peak()
    verdict = sb.compare(model, inputs, on).verdict
    print(f"{verdict}: {weights / 2**30:.2f} GiB of weights, and {(peak() - before) / weights:.2f} copies more")


if __name__ == "__main__":
    main(sys.argv[1:] or ["eager", "openblas"])
