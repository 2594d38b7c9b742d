"""A rule for each PyTorch operator that rounds. Rules have the operator's name and its parameters' names."""

from samebits.defences.arithmetic.operators import (
    attention,
    elementwise,
    norms,
    ordering,
    products,
    reductions,
    windows,
)
from samebits.defences.arithmetic.operators.table import RULES

__all__ = ["RULES", "attention", "elementwise", "norms", "ordering", "products", "reductions", "windows"]
