"""A sample of benchmarks/operators.py. It runs apart, since importing PyTorch's test utilities changes the process."""

import subprocess
import sys
from pathlib import Path

OPERATORS = """
    add addmm bmm cdist cumsum cumprod erf fft.irfft2 fft.rfft index_add linalg.cholesky linalg.eigh linalg.qr
    linalg.solve linspace logsumexp masked.softmax matmul mean mode nansum nn.functional.avg_pool2d
    nn.functional.binary_cross_entropy_with_logits nn.functional.conv_transpose2d nn.functional.conv3d
    nn.functional.interpolate.bicubic nn.functional.layer_norm randn sort topk uniform unique
"""


def test_eager_is_never_a_fault_and_outputs_too_large_never_pass():
    names = OPERATORS.split()
    script = Path(__file__).parents[2] / "benchmarks" / "operators.py"
    run = subprocess.run([sys.executable, script, "--samples", "2", *names], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith(f"{len(names)} operators\n"), run.stdout
