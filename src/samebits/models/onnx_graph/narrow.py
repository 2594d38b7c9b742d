"""Types of fewer than 8 bits, and 8-bit floats. Their values are held exactly in a wider type.

A tensor then no longer shows its type, so that is followed through the graph before it runs.
"""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class NarrowType:
    lowest: float
    highest: float
    mantissa: int | None = None
    """A float's stored bits of precision. None for an integer."""
    least_exponent: int = 0

    @property
    def held_as(self) -> torch.dtype:
        return torch.float32 if self.mantissa else torch.int8 if self.lowest else torch.uint8


NARROW = {
    17: NarrowType(-448, 448, 3, -6),  # FLOAT8E4M3FN
    18: NarrowType(-240, 240, 3, -7),  # FLOAT8E4M3FNUZ
    19: NarrowType(-57344, 57344, 2, -14),  # FLOAT8E5M2
    20: NarrowType(-57344, 57344, 2, -15),  # FLOAT8E5M2FNUZ
    21: NarrowType(0, 15),  # UINT4
    22: NarrowType(-8, 7),  # INT4
    23: NarrowType(-6, 6, 1, 0),  # FLOAT4E2M1
    25: NarrowType(0, 3),  # UINT2
    26: NarrowType(-2, 1),  # INT2
}
"""By ONNX's number for each."""
_KEEPING = {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_READING = {"QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized", "Cast", "Shape", "Size"}


def follow(node: Any, types: dict[str, int]) -> bool:
    """Add the node's output to `types` if it is narrow. False if the node would be wrong on widened inputs."""
    given = [types.get(name, 0) for name in node.input]
    attributes = {attribute.name: attribute for attribute in node.attribute}
    found = 0
    if node.op_type in _KEEPING:
        found = given[0]
    elif node.op_type == "Constant" and "value" in attributes:
        found = attributes["value"].t.data_type
    elif node.op_type == "QuantizeLinear":
        found = sum(given[2:]) or (attributes["output_dtype"].i if "output_dtype" in attributes else 0)
    if found in NARROW:
        types[node.output[0]] = found
    return not any(given) or node.op_type in _KEEPING | _READING
