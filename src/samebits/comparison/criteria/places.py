"""Name an element of an output, and the sample that it belongs to."""

from collections.abc import Sequence

from torch import Tensor

from samebits import floats, trees


def sample_of(position: tuple[int, ...], output: Tensor, samples: Sequence[int]) -> int | None:
    if position and output.shape[:1] == (len(samples),):
        return samples[position[0]]
    return samples[0] if len(samples) == 1 else None


def place_of(path: str, position: tuple[int, ...], output: Tensor, samples: Sequence[int]) -> str:
    """Such as "output logits [3] of sample 17"."""
    sample = sample_of(position, output, samples)
    within = list(position[1:] if sample is not None and (len(samples) > 1 or position[:1] == (0,)) else position)
    return (
        trees.output_name(path) + (f" {within}" if within else "") + ("" if sample is None else f" of sample {sample}")
    )


def contrast(path: str, position: tuple[int, ...], got: Tensor, expected: Tensor, samples: Sequence[int]) -> str:
    """Such as "output [3] of sample 17 is 0.5 where float64 gives 0.25"."""
    ours, theirs = (floats.real(values)[position].item() for values in (got, expected))
    return f"{place_of(path, position, expected, samples)} is {ours:.9g} where float64 gives {theirs:.9g}"


def first_position(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[0].tolist())
