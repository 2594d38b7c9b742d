"""A mistake in a quantised artefact."""

from dataclasses import dataclass
from typing import Literal

EXPORT_AGAIN = "Export this model again, and compare the float export with it before you quantise."


@dataclass(frozen=True)
class Flaw:
    cause: Literal["weights", "calibration"]
    where: str
    """Empty if no check showed the place."""
    found: str
    """What is wrong there, as a clause."""
    fix: str


def in_weights(where: str, found: str, part: str = "scales and zero points") -> Flaw:
    return Flaw("weights", where, found, f"Quantise it again from this model, and check how its {part} are written.")


def in_calibration(where: str, found: str) -> Flaw:
    return Flaw("calibration", where, found, "Calibrate again, on inputs like these and with the same preprocessing.")
