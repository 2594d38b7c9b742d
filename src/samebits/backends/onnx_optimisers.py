"""The names of the installed ONNX Runtime's optimisers. It ignores any other name that it is told to switch off."""

import difflib
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache

from samebits.errors import CannotRun, UsageError

# Its log names the transformers that it applies, but not the rules inside the rule-based ones.
_REWRITE_RULES = """
    EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite
""".split()  # noqa: SIM905
_LOAD_ONE_NODE = """
import sys, onnx.parser, onnxruntime
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}')
settings = onnxruntime.SessionOptions()
settings.log_severity_level = 0
providers = ["CPUExecutionProvider"]
onnxruntime.InferenceSession(model.SerializeToString(), settings, providers, disabled_optimizers=sys.argv[1:])
"""


def _applied(without: Iterable[str] = ()) -> list[str]:
    """The transformers that a session applies, in order. It logs from C++, so it runs in a child process."""
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _LOAD_ONE_NODE, *without]
    child = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2]
        raise CannotRun(f"ONNX Runtime did not list its optimisers ({reason}): use opt= in place of without=.")
    return list(dict.fromkeys(re.findall(r"GraphTransformer (\w+) modified", child.stderr)))


@cache
def optimiser_names() -> tuple[str, ...]:
    """Those that can be switched off, narrow ones first."""
    applied = _applied()
    unstoppable = _applied(without=applied)
    transformers = [name for name in applied if name not in unstoppable]
    return *_REWRITE_RULES, *sorted(transformers, key=lambda name: "Fusion" not in name)


def check_optimisers(names: Iterable[str]) -> None:
    for name in names:
        if name not in optimiser_names():
            close = difflib.get_close_matches(name, optimiser_names(), 3)
            advice = f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(optimiser_names())}."
            raise UsageError(f"This ONNX Runtime has no optimiser {name!r} that can be switched off: {advice}")
