"""Record under another PyTorch and compare here: python benchmarks/versions.py OTHER_PYTHON

OTHER_PYTHON is the interpreter of an environment with samebits and that PyTorch. Each chimera is then run again in
both environments, outside any recording.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from torch import nn

from samebits import demo

AGAIN = """
import sys, numpy, torch, samebits as sb
calls = list(torch.from_numpy(numpy.load("found.npy")).split(1))
print([int(each.argmax()) for each in sb.run(sys.argv[1], [each / 255 for each in calls], sys.argv[2])])
"""


def with_elu():
    module = demo.classifier().module
    module[2] = nn.ELU()
    return module


def main(other):
    elu = f"{Path(__file__).resolve()}:with_elu"
    probes = ["--probes", "--probe-samples", "256"]
    for model, on in (("samebits.demo:classifier", "eager"), (elu, "eager"), (elu, "inductor")):
        with tempfile.TemporaryDirectory() as folder:

            def run(*line, folder=folder):
                return subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True).stdout

            run(other, "-m", "samebits", "record", model, demo.IMAGES, "--on", on, *probes, "-o", "there.run")
            both = ["--on", "recorded:file=there.run", "--on", on]
            shown = run(sys.executable, "-m", "samebits", "compare", model, *both, "--json", "report.json")
            print(model.rpartition(":")[2], *(line for line in shown.splitlines() if line[:1].strip()), sep="\n  ")
            if chimeras := json.loads(Path(folder, "report.json").read_text())["chimeras"]:
                np.save(Path(folder, "found.npy"), np.array([each["input"] for each in chimeras], np.uint8))
                there, here = (json.loads(run(each, "-c", AGAIN, model, on)) for each in (other, sys.executable))
                print(f"  Run again, {sum(np.not_equal(there, here))} of {len(chimeras)} split the two environments.")


if __name__ == "__main__":
    main(*sys.argv[1:])
