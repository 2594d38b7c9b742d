"""Record and compare, against Polygraphy: python benchmarks/record_cost.py IMAGE_FOLDER POLYGRAPHY [SAMPLES]

Both tools get the same ONNX file of ResNet-18 and the same preprocessed images in batches of 16. The first command
saves a run, and the second runs again and compares with it. The bare job is those two runs and nothing else.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from compare_cost import distinct_batches

import samebits as sb
from samebits.inputs.loading import batches, open_source

LOADER = """
import numpy as np
def load_data():
    images = np.load("images.npy", mmap_mode="r")
    return ({"x": np.array(images[start : start + 16])} for start in range(0, len(images), 16))
"""
BARE = """
import onnxruntime, loader
session = onnxruntime.InferenceSession("model.onnx")
[session.run(None, feed) for feed in loader.load_data()]
"""


def seconds(line, folder):
    start = time.perf_counter()
    subprocess.run(line, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main(images, polygraphy, samples=256, rounds=2):
    model = sb.load_model("timm:resnet18.a1_in1k")
    decoded = [call.args[0] for call in batches(open_source(Path(images), model.needs).read(), model.prepare)]
    ours = [sys.executable, "-m", "samebits"]
    theirs = [polygraphy, "run", "model.onnx", "--onnxrt", "--data-loader-script", "loader.py"]
    given = ["model.onnx", "images.npy", "--on", "onnxruntime"]
    jobs = {
        "bare": [[sys.executable, "-c", BARE]] * 2,
        "Polygraphy": [[*theirs, "--save-outputs", "out.json"], [*theirs, "--load-outputs", "out.json"]],
        "Polygraphy, saving inputs too": [
            [*theirs, "--save-inputs", "in.json", "--save-outputs", "out.json"],
            [*theirs[:4], "--load-inputs", "in.json", "--load-outputs", "out.json"],
        ],
        "samebits": [
            [*ours, "record", *given, "-o", "saved.run"],
            [*ours, "compare", "model.onnx", "--on", "recorded:file=saved.run", "--on", "onnxruntime"],
        ],
    }
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model.module, (decoded[0],), Path(folder, "model.onnx"), input_names=["x"], verbose=False)
        np.save(Path(folder, "images.npy"), torch.cat(list(distinct_batches(decoded, int(samples)))).numpy())
        Path(folder, "loader.py").write_text(LOADER)
        for _, (name, lines) in itertools.product(range(int(rounds)), jobs.items()):
            times = [seconds(line, folder) for line in lines]
            print(f"{name}: {times[0]:.1f} + {times[1]:.1f} = {sum(times):.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
