"""Which values are shape arithmetic.

floor(10 * 0.7) is 7 in float32 and 6 in float64, so a size that a graph computes in floats is right only in the file's
own precision. Where a node reads one, it is computed as written: not widened, not cast, and with no noise. The same
value still gets all three where it is used as data.
"""

from torch import Tensor

SMALL = 64
"""A tensor with more elements is data."""

SHAPE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range", "If"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Resize", "Upsample", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "SplitToSequence", "Trilu"), slice(1, None)),
    **dict.fromkeys(("Pad", "OneHot"), slice(1, 2)),
    "Loop": slice(2),
}
"""The inputs of each operator that decide the shape of its outputs."""


def is_exact(value: object) -> bool:
    """Whether it is absent, or a few integers: the same in any precision."""
    return value is None or (isinstance(value, Tensor) and not value.is_floating_point() and value.numel() <= SMALL)
