"""Tune Algorithm 1's step on training images: python benchmarks/tune_step.py fashion|cifar SHARED SAMPLES STEPS STEP...

Successes are too rare to tune on. The chance of one grows with the number of distinct valid inputs that the joint
phase visits close to the boundary, so this counts those whose two best scores lie within 0.01.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import samebits as sb
from samebits import demo
from samebits.inputs import idx
from samebits.studies.subjects import Data, Subjects


def close_points(subjects, name, samples, method):
    close = set()

    def watched(hunt):
        splits = hunt.splits

        def count(scores):
            best = np.sort(scores[0])
            if best[-1] - best[-2] < 0.01:
                close.add(scores.tobytes())
            return splits(scores)

        hunt.splits = count
        # Running on past a success gives every step size the same number of steps.
        return iter(list(method(hunt)))

    images, labels = subjects.samples(name, True)
    on = ["mkl", "openblas"]
    found = sb.search(subjects.model(name), images, on, labels=labels, limit=samples, target="random", method=watched)
    return len(close) / samples, len(found.chimeras)


def main(name, shared, samples, steps, *sizes):
    weights = Path(shared, "models/cifar10-vgg.safetensors")
    data = Data(idx.FOLDER, Path(shared, "data/cifar10"), None, demo.WEIGHTS, weights)
    with tempfile.TemporaryDirectory() as folder:
        subjects = Subjects(data, Path(folder), 0, quick=False)
        for size in map(float, sizes):
            method = sb.TugOfWar(size, int(steps) * 2 // 5, int(steps) * 3 // 5)
            close, found = close_points(subjects, name, int(samples), method)
            print(f"{name}, step {size:g}: {close:.1f} close points an image, {found} chimeras", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
