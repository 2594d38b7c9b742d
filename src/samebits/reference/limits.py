"""How much further than the simulated backends a real one may be from float64."""

ELEMENT_FACTOR = 8.0
"""An element may be off by this many times the furthest that a simulated backend moved it."""
OVERALL_FACTOR = 4.0
"""And a whole output by this many times their root mean square."""
FEWEST_FOR_OVERALL = 16
TIE_GAIN = 8.0
"""Noise this many times stronger finds the elements that hang on a tie, a floor or a threshold."""
