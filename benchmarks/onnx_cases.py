"""The ONNX reference on ONNX's own node cases: python benchmarks/onnx_cases.py [PART_OF_A_NAME...]

Each case is run plainly, as `eager` runs it, and in float64, as a comparison's reference does.
"""

import sys
import warnings
from collections import Counter

import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

from samebits import trees
from samebits.inputs.call import Call
from samebits.models.onnx_graph.module import OnnxModule
from samebits.models.onnx_graph.reading import DTYPES, from_array
from samebits.reference.envelope import Envelope
from samebits.reference.model import Reference


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def is_plain(case):
    """Whether it takes and gives only tensors of booleans, of integers of 8 bits or more, or floats of 16 or more."""
    graph = case.model.graph
    return all(port.type.tensor_type.elem_type in DTYPES for port in (*graph.input, *graph.output))


def reference_of(module, tensors):
    """At the precision of the first floats among the tensors."""
    working = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    return Reference(module, None, working, 0.0)


def is_close(found, expected, case):
    """Within the case's own tolerance, or one rounding of the expected type if that is more."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return found.shape == expected.shape and found.tolist() == expected.tolist()
    tolerance = max(case.rtol, torch.finfo(expected.dtype).eps)
    return torch.allclose(found.to(expected.dtype).double(), expected.double(), tolerance, case.atol, equal_nan=True)


def outcome(case, wide):
    """ "right", "rounding" (both it and the case's outputs lie in the rounding envelope), "wrong" or "refused"."""
    inputs, expected = (
        [from_array(onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item) for item in part]
        for part in case.data_sets[0]
    )
    call = Call(tuple(inputs), {})
    try:
        module = OnnxModule(case.model)
        reference = reference_of(module, inputs + expected)
        truth = reference.truth(call) if wide else None
        found = truth.outputs if wide else trees.leaves(module(*inputs))
    except Exception:  # That makes a comparison inconclusive.
        return "refused"
    dtypes = [truth.dtypes[path] if wide else values.dtype for path, values in found.items()]
    if [(values.shape, dtype) for values, dtype in zip(found.values(), dtypes, strict=True)] != [
        (values.shape, values.dtype) for values in expected
    ]:
        return "wrong"
    if all(is_close(*pair, case) for pair in zip(found.values(), expected, strict=True)):
        return "right"
    envelope = Envelope(reference, call, truth or reference.truth(call), 0)
    sides = [dict(zip(found, expected, strict=True))] + [found] * (not wide)
    return "rounding" if all(envelope.settle(side).ratio <= 1 for side in sides) else "wrong"


def main(parts):
    cases = [case for case in node_cases() if not parts or any(part in case.name for part in parts)]
    plain = [case for case in cases if is_plain(case)]
    print(f"onnx {onnx.__version__}: {len(cases)} node cases, {len(plain)} on plain tensors")
    wrong = 0
    for title, wide in (("plain", False), ("float64", True)):
        outcomes = {case.name.removeprefix("test_"): outcome(case, wide) for case in plain}
        counts = Counter(outcomes.values())
        print(f"{title}: " + ", ".join(f"{counts[kind]} {kind}" for kind in ("right", "rounding", "wrong", "refused")))
        for kind in ("rounding", "wrong", "refused"):
            print(f"  {kind}:", *(name for name, found in outcomes.items() if found == kind))
        wrong += counts["wrong"]
    return int(wrong > 0)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main(sys.argv[1:]))
