"""What a comparison costs beyond its forward passes: python benchmarks/compare_cost.py IMAGE_FOLDER [SAMPLES]

The bare time is that of the same batches on plain PyTorch and a plain ONNX Runtime session, one backend after the
other, with the images already decoded. The comparison gets the same decoded batches and the same exported file.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from peak import peak_mib, reset_peak

import samebits as sb
from samebits.inputs.loading import batches, open_source

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def distinct_batches(decoded, samples):
    """The folder's images again and again, each time shifted, so that no two samples are equal."""
    rounds = (batch.roll(shift, -1) for shift in itertools.count() for batch in decoded)
    return itertools.islice(rounds, samples // len(decoded[0]))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(folder, samples=1024):
    import onnxruntime

    samples, model = int(samples), sb.load_model("timm:resnet18.a1_in1k")
    decoded = [call.args[0] for call in batches(open_source(Path(folder), model.needs).read(), model.prepare)]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        file = Path(scratch, "model.onnx")
        torch.onnx.export(model.module, (decoded[0],), file, input_names=["x"], verbose=False)
        for count in (samples // 8, samples):
            reset_peak()
            start = time.perf_counter()
            result = sb.compare(model, distinct_batches(decoded, count), ["eager", f"onnxruntime:file={file}"])
            took, peak = time.perf_counter() - start, peak_mib()
            judged = len(result.sides[0].errors)
            print(f"{count} images: {result.verdict} in {took:.1f} s, {judged} in float64, peak {peak:.0f} MiB")
        session = onnxruntime.InferenceSession(file)
        bare = sum(
            seconds(lambda run=run: [run(batch) for batch in distinct_batches(decoded, samples)])
            for run in (model.module, lambda batch: session.run(None, {"x": batch.numpy()}))
        )
    print(f"bare forward passes: {bare:.1f} s; ratio {took / bare:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
