"""How the axes of a product's operands are read."""

from typing import NamedTuple


class Axes(NamedTuple):
    """Operands are (*shared, *rows, *summed). The result is (*shared, *left rows, *right rows), permuted by `order`."""

    shared: int = 0
    summed: int = 1
    order: tuple[int, ...] | None = None

    def rows(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[self.shared : len(shape) - self.summed])

    def result(self, left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
        return (*left[: self.shared], *self.rows(left), *self.rows(right))
