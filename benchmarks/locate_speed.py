"""What locating costs: python benchmarks/locate_speed.py depth|resnet|minifier|profile

depth: exports for one fault at several depths of the model.
resnet, minifier: a ReLU that Inductor compiles wrongly in ResNet-18, for samebits and for PyTorch's accuracy minifier.
profile: the profile and the layers' shares of SmolLM2-135M in float32, eager against Inductor.

Each starts with an empty compiler cache, and counts its imports.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESNET = """
import torch, torchvision, torch._inductor.config
torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
torch.manual_seed(0)
model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
"""
LOCATE = """
import samebits as sb
found = sb.locate(model, x, on=["eager", "inductor"])
print(found, f"{found.builds} compilations", sep="\\n")
assert found.confirmed and found.script
"""
COMPILE = """
with torch.no_grad():
    torch.compile(model)(x)
"""
PROMPT = "Explain in two sentences why the sky is blue during the day and red at sunset."


def python(*args, **variables):
    return subprocess.run([sys.executable, *args], env=os.environ | variables, check=False).returncode


def resnet():
    assert python("-c", RESNET + LOCATE) == 0


def minifier():
    """The run that finds the fault and writes a launcher, then the launcher, which writes repro.py."""
    level = {"TORCHDYNAMO_REPRO_AFTER": "aot", "TORCHDYNAMO_REPRO_LEVEL": "4"}
    python("-c", RESNET + COMPILE, **level)
    (launcher,) = Path.cwd().rglob("minifier_launcher.py")
    python(str(launcher))
    print(next(Path.cwd().rglob("repro.py")).read_text())


def depth():
    import torch
    from locate_cases import WIDTH, Stack

    import samebits as sb

    class Glued(Stack):
        """The fault is in the model's own code, so only a bisection of its operators finds it."""

        def forward(self, x, *args):
            for place, block in enumerate(self.blocks):
                x = block(torch.nn.functional.softplus(x, beta=2) if place == len(self.blocks) // 3 else x, args)
            return x

    for blocks in (8, 32, 128):
        models = Stack(torch.nn.Softplus(beta=2), blocks, blocks // 3), Glued(None, blocks, None)
        inputs = torch.randn(2, WIDTH), torch.randn(2, WIDTH)
        found = [sb.locate(each.eval(), inputs, on=["eager", "openvino:dtype=f32"]) for each in models]
        assert all(each.confirmed and len(each.operators) == 1 for each in found)
        print(f"{blocks} blocks: {found[0].builds} exports for a module, {found[1].builds} for code between modules")


def profile():
    start = time.perf_counter()
    import samebits as sb
    from samebits.diagnosis.measuring import measured
    from samebits.diagnosis.patching import patch

    model = sb.load_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    with measured(model, [PROMPT], ["eager:dtype=f32", "inductor:dtype=f32"]) as measurement:
        layers = measurement.profile().layers
        print(f"profile of {len(layers)} layers on {measurement.first.subject.call.describe()}", end=" ")
        print(
            f"in {time.perf_counter() - start:.0f} s; logits differ by {measurement.profile().difference:.2g}",
            flush=True,
        )
        found = patch(measurement)
    for each in found.kinds:
        print(f"{each.kind}: {each.own:.1%} on the same input, {each.total:.1%} on each backend's own")
    print(f"unexplained: {found.unexplained_own:.1%}, {found.unexplained:.1%}")
    print(*sorted(found.layers, key=lambda each: -abs(each.total))[:5], sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache", TMPDIR=folder)
        tempfile.tempdir = folder
        os.chdir(folder)
        begun = time.perf_counter()
        {"depth": depth, "resnet": resnet, "minifier": minifier, "profile": profile}[sys.argv[1]]()
        print(f"{sys.argv[1]}: {time.perf_counter() - begun:.0f} s in all")
