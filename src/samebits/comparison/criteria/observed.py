"""What a criterion is given to judge."""

from dataclasses import dataclass

from samebits import trees


@dataclass(frozen=True)
class Seen:
    """What one backend gave for one call."""

    side: str
    outputs: trees.Leaves
    effects: trees.Leaves
    writes_inputs: bool = True
    any_float_type: bool = False
    """It declares its precision, and may return any floating-point type."""
    by_answers: bool = False
    """It is quantised, so rounding does not bound its values."""
    partial: bool = False
    """It may lack some of the model's outputs, as a user's own file may."""
    shows_buffers: bool = True
    """False where its state cannot be seen, as a callable's cannot."""
