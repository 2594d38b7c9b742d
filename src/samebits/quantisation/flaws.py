"""A mistake in a quantised artefact."""

from dataclasses import dataclass
from typing import Literal

EXPORT_AGAIN = "Compare the float model or export that you quantised with this one, and quantise again once they agree."


@dataclass(frozen=True)
class Flaw:
    cause: Literal["weights", "calibration"]
    where: str
    """Empty if no check showed the place."""
    found: str
    """What is wrong there, as a clause."""
    fix: str


def in_weights(where: str, found: str, part: str = "scales and zero points") -> Flaw:
    fix = f"Check that it was made from this layer of this checkpoint, and how its {part} are written."
    return Flaw("weights", where, found, fix)


def in_calibration(where: str, found: str) -> Flaw:
    return Flaw("calibration", where, found, "Calibrate again, on inputs like these and with the same preprocessing.")
