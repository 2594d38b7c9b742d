"""The loops of the `int16` kernel, for Numba. Each does its `part` of the work, out of `parts`.

Tensors arrive as addresses. An operand is (address, is bfloat16, offset of each shared entry, offset of each row,
offset of each contiguous run within a row, length of a run), with offsets in elements.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray
from numba.extending import overload, register_jitable

from samebits.defences.arithmetic import DIGIT_BITS, PRODUCT_BITS, PRODUCT_FLOOR, SUM_BITS, SUM_FLOOR, formulas
from samebits.defences.arithmetic.tile import LANES, ROWS, multiply_tile, pointer

Array = Any
Loop = Callable[[int, int, Any], None]
_OPTIONS = {"error_model": "numpy"}
_jitted: Callable[[Any], Any] = register_jitable(**_OPTIONS)
_inlined: Callable[[Any], Any] = register_jitable(forceinline=True, **_OPTIONS)

_HALF_DIGIT = 2 ** (DIGIT_BITS - 1)
_BLOCK = 127
"""Pairs of terms whose cross products still fit in an int32."""
_PLANES = 4
"""A row is cut into its low digits, its high digits, their sums, and its magnitudes without the low digit."""
_GLANCE = 32
"""Pairs of terms after which an overlap is looked at. Most are large enough after the first few."""
_LEAST_UNIT = PRODUCT_FLOOR * 2.0**-PRODUCT_BITS
_GROUP = 8 * ROWS
_PACKED = 2**20
"""Elements of the narrow operand that are packed at once."""
_FEW = 4
"""Up to this many rows, plain dot products beat a mostly empty tile."""
_SHIFT = 1.5 * 2.0**52
"""Adding this leaves the nearest integer in a float64's low bits."""

_SCALAR: dict[Any, Any] = {
    formulas.choose: lambda condition, first, second: first if condition else second,
    formulas.nearest: lambda x: np.rint(x),
    formulas.exponent: lambda power_of_two: float((np.float64(power_of_two).view(np.int64) >> 52) - 1023),
    formulas.sqrt: lambda x: np.float64(np.float32(np.sqrt(x))),
}
for _, _formula in inspect.getmembers(formulas, inspect.isfunction):
    _body = _SCALAR.get(_formula, _formula)
    overload(_formula, {"forceinline": True, **_OPTIONS}, strict=False)((lambda body: lambda *_: body)(_body))


@_inlined
def _floats(address: int, start: int, count: int) -> Array:
    return carray(pointer(address + 4 * start), count, np.float32)


@_inlined
def _share(part: int, parts: int, count: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@_inlined
def _unit(row: Array, bits: int, floor: float) -> Any:
    """As integers, magnitudes keep their order and NaN is the largest."""
    patterns, largest = row.view(np.int32), np.int32(0)
    for place in range(len(row)):
        largest = max(largest, np.int32(patterns[place] & 0x7FFFFFFF))
    size = np.float64(np.int32(largest).view(np.float32))
    return formulas.ceiling(floor if size < floor else size) / (1 << bits)


@_inlined
def _total(row: Array) -> Any:
    unit = _unit(row, SUM_BITS, SUM_FLOOR)
    if math.isnan(unit):
        return np.float64(row.max()) + np.float64(row.min())
    scale, origin, total = 1 / unit, np.float64(_SHIFT).view(np.int64), np.int64(0)
    for place in range(len(row)):
        total += np.float64(row[place] * scale + _SHIFT).view(np.int64) - origin
    return total * unit


def totals(part: int, parts: int, job: Any) -> None:
    address, count, terms, out = job
    sums = carray(pointer(out), count, np.float64)
    first, stop = _share(part, parts, count)
    for row in range(first, stop):
        sums[row] = _total(_floats(address, row * terms, terms))


@_jitted
def _summed(values: Array, others: Array, products: Array) -> Any:
    """The total of two rows' float32 products, which are written to `products` on the way."""
    for place in range(len(products)):
        products[place] = values[place] * others[place]
    return _total(products)


def pairwise(part: int, parts: int, job: Any) -> None:
    left, right, count, height, width, terms, out = job
    products = np.empty(terms, np.float32)
    first, stop = _share(part, parts, count * height)
    for row in range(first, stop):
        values, results = _floats(left, row * terms, terms), _floats(out, row * width, width)
        for column in range(width):
            others = _floats(right, (row // height * width + column) * terms, terms)
            results[column] = _summed(values, others, products)


def applying(formula: formulas.Formula) -> Loop:
    def loop(part: int, parts: int, job: Any) -> None:
        address, count, out = job
        first, stop = _share(part, parts, count)
        values, results = _floats(address, first, stop - first), _floats(out, first, stop - first)
        for place in range(stop - first):
            results[place] = formula(np.float64(values[place]))

    loop.__qualname__ = formula.__name__
    return loop


@_inlined
def _fetch(operand: Any, entry: int, row: int, spare: int) -> Array:
    """One row as contiguous float32: where it lies, or else gathered at the address `spare`."""
    address, half, entries, rows, runs, length = operand
    start = entries[entry] + rows[row]
    if len(runs) == 1 and not half:
        return _floats(address, start, length)
    if length == 1 and not half:
        gathered = _floats(spare, 0, len(runs))
        for run in range(len(runs)):
            gathered[run] = _floats(address, start + runs[run], 1)[0]
        return gathered
    for run in range(len(runs)):
        target = _floats(spare, run * length, length).view(np.uint32)
        if half:
            halves = carray(pointer(address + 2 * (start + runs[run])), length, np.uint16)
            for place in range(length):
                target[place] = np.uint32(halves[place]) << 16
        else:
            whole = _floats(address, start + runs[run], length).view(np.uint32)
            for place in range(length):
                target[place] = whole[place]
    return _floats(spare, 0, len(runs) * length)


@_inlined
def _integer(value: Any, scale: Any) -> Any:
    return np.int32(np.rint(value * scale))


@_inlined
def _magnitude(integer: Any) -> Any:
    return np.int32(abs(integer)) >> DIGIT_BITS


@_jitted
def _cut(row: Array, floor: float, address: int, stride: int) -> Any:
    """Write a row's planes as int16, `stride` bytes apart. Returns its unit."""
    unit = _unit(row, PRODUCT_BITS, floor)
    if not math.isnan(unit):
        scale = np.float32(1 / unit)
        lows, highs = (
            carray(pointer(address), len(row), np.int16),
            carray(pointer(address + stride), len(row), np.int16),
        )
        both = carray(pointer(address + 2 * stride), len(row), np.int16)
        sizes = carray(pointer(address + 3 * stride), len(row), np.int16)
        for place in range(len(row)):
            whole = _integer(row[place], scale)
            high = np.int32(whole + _HALF_DIGIT) >> DIGIT_BITS
            low = whole - (high << DIGIT_BITS)
            lows[place], highs[place], both[place], sizes[place] = low, high, low + high, _magnitude(whole)
    return unit


@_inlined
def _bias(address: int, index: int) -> Any:
    return np.float64(_floats(address, index, 1)[0]) if address else 0.0


@_inlined
def _above_floor(unit: Any, other: Any) -> Any:
    """False for a row of zeros, and for one that is not finite."""
    return unit > _LEAST_UNIT and other > _LEAST_UNIT


@_inlined
def _overlaps(values: Array, scale: Any, integers: Array, least: int) -> bool:
    overlap = np.int64(0)
    for start in range(0, len(values), 2 * _GLANCE):
        if overlap >= least:
            break
        some, others = values[start : start + 2 * _GLANCE], integers[start : start + 2 * _GLANCE]
        for place in range(len(some)):
            overlap += np.int32(_magnitude(_integer(some[place], scale)) * _magnitude(others[place]))
    return bool(overlap >= least)


@_jitted
def _dots(job: Any, entry: int, first: int, stop: int, scratch: Array, integers: Array) -> None:
    wide, narrow, (out, entries, row_places, column_places), biases, floors, least_overlap = job
    spare, other_spare = np.int64(scratch[0].ctypes.data), np.int64(scratch[1].ctypes.data)
    units = np.empty(len(integers))
    for column in range(len(integers)):
        values = _fetch(narrow, entry, column, spare)
        units[column] = _unit(values, PRODUCT_BITS, floors[1])
        scale = np.float32(1 / units[column])
        for place in range(0 if math.isnan(scale) else len(values)):
            integers[column, place] = _integer(values[place], scale)
    for row in range(first, stop):
        values = _fetch(wide, entry, row, spare)
        unit = _unit(values, PRODUCT_BITS, floors[0])
        scale, row_bias = np.float32(1 / unit), _bias(biases[0], entry * len(row_places) + row)
        for column in range(len(integers)):
            total = np.int64(0)
            for place in range(0 if math.isnan(unit) else len(values)):
                total += np.int64(_integer(values[place], scale)) * np.int64(integers[column, place])
            value = total * unit * units[column]
            if _above_floor(unit, units[column]) and not _overlaps(values, scale, integers[column], least_overlap):
                value = _summed(values, _fetch(narrow, entry, column, other_spare), scratch[2])
            value += row_bias + _bias(biases[1], entry * len(integers) + column)
            _floats(out, entries[entry] + row_places[row] + column_places[column], 1)[0] = value


@_jitted
def _strip(rows: int, tiles: int, panel: int, pairs: int, sums: int, out: int) -> None:
    """The exact products of `tiles` tiles of rows with one panel, from three products of digits (Karatsuba)."""
    size, blocks = tiles * ROWS * LANES, -(-pairs // _BLOCK)
    digits, totals = carray(pointer(sums), (3, size), np.int32), carray(pointer(out), size, np.int64)
    totals[:] = 0
    for block in range(blocks):
        first, stop = _share(block, blocks, pairs)
        for digit in range(3):
            at = digit * pairs + first
            for tile in range(tiles):
                source, target = (
                    rows + 4 * (at + tile * ROWS * _PLANES * pairs),
                    sums + 4 * (digit * size + tile * ROWS * LANES),
                )
                multiply_tile(source, _PLANES * pairs, panel + 4 * LANES * at, stop - first, target)
        for place in range(size):
            low, high = np.int64(digits[0, place]), np.int64(digits[1, place])
            cross = np.int64(np.int32(digits[2, place] - low - high))
            totals[place] += low + (cross << DIGIT_BITS) + (high << 2 * DIGIT_BITS)


@_jitted
def _strip_overlaps(rows: int, tiles: int, panel: int, pairs: int, sums: int, out: int, least: int) -> bool:
    """Add to `out` the overlaps of `tiles` tiles of rows with one panel, up to `least`. True if all reach it."""
    size, reached = ROWS * LANES, True
    more = carray(pointer(sums), size, np.int32)
    for tile in range(tiles):
        overlaps, smallest = carray(pointer(out + 4 * tile * size), size, np.int32), np.int32(0)
        for first in range(0, pairs, _GLANCE):
            at = (_PLANES - 1) * pairs + first
            source = rows + 4 * (at + tile * ROWS * _PLANES * pairs)
            multiply_tile(source, _PLANES * pairs, panel + 4 * LANES * at, min(_GLANCE, pairs - first), sums)
            smallest = np.int32(least)
            for place in range(size):
                overlaps[place] = min(np.int32(overlaps[place] + more[place]), np.int32(least))
                smallest = min(smallest, overlaps[place])
            if smallest >= least:
                break
        reached = reached and bool(smallest >= least)
    return reached


@_jitted
def _sum_lanes(
    job: Any, entry: int, row: int, unit: Any, first: int, units: Array, overlaps: Array, scratch: Array
) -> None:
    """Write a row's products again, as sums, with those columns from `first` on that it overlaps too little."""
    wide, narrow, (out, entries, row_places, column_places), biases, _, least_overlap = job
    values, fetched = _floats(np.int64(scratch[0].ctypes.data), 0, 0), False
    for lane in range(len(units)):
        if overlaps[lane] < least_overlap and _above_floor(unit, units[lane]):
            if not fetched:
                values, fetched = _fetch(wide, entry, row, np.int64(scratch[0].ctypes.data)), True
            column = first + lane
            value = _summed(values, _fetch(narrow, entry, column, np.int64(scratch[1].ctypes.data)), scratch[2])
            bias = _bias(biases[0], entry * len(row_places) + row)
            bias += _bias(biases[1], entry * len(column_places) + column)
            _floats(out, entries[entry] + row_places[row] + column_places[column], 1)[0] = value + bias


@_jitted
def _tiles(job: Any, entry: int, first: int, stop: int, scratch: Array, group: Array, panels: Array) -> None:
    wide, narrow, (out, entries, row_places, column_places), biases, floors, least_overlap = job
    pairs, width, most = group.shape[1] // _PLANES, len(column_places), len(panels) * LANES
    row_units, column_units, column_biases = np.empty(_GROUP), np.empty(most), np.empty(most)
    sums, totals = np.empty((3, _GROUP, LANES), np.int32), np.empty((_GROUP, LANES), np.int64)
    overlaps = np.empty((_GROUP, LANES), np.int32)
    spare, digits = np.int64(scratch.ctypes.data), np.int64(group.ctypes.data)
    for left in range(0, width, most):
        columns = min(most, width - left)
        for column in range(columns):
            values = _fetch(narrow, entry, left + column, spare)
            column_units[column] = _cut(values, floors[1], digits + 4 * _PLANES * pairs * (column % LANES), 4 * pairs)
            column_biases[column] = _bias(biases[1], entry * width + left + column)
            if column % LANES == LANES - 1 or column == columns - 1:
                panel = panels[column // LANES]
                for place in range(_PLANES * pairs):
                    for lane in range(LANES):
                        panel[place, lane] = group[lane, place]
        for top in range(first, stop, _GROUP):
            rows = min(_GROUP, stop - top)
            for row in range(rows):
                values = _fetch(wide, entry, top + row, spare)
                row_units[row] = _cut(values, floors[0], digits + 4 * _PLANES * pairs * row, 4 * pairs)
            for start in range(0, columns, LANES):
                packed = np.int64(panels.ctypes.data) + 4 * _PLANES * pairs * start
                tiles, lanes = -(-rows // ROWS), min(LANES, columns - start)
                strip = digits, tiles, packed, pairs, np.int64(sums.ctypes.data)
                _strip(*strip, np.int64(totals.ctypes.data))
                for row in range(rows):
                    unit, place = row_units[row], entries[entry] + row_places[top + row]
                    bias = _bias(biases[0], entry * len(row_places) + top + row)
                    for lane in range(lanes):
                        # An unsigned index spares Numba's check for a negative one.
                        at = np.uint64(start + lane)
                        value = totals[row, lane] * unit * column_units[at] + (bias + column_biases[at])
                        _floats(out, place + column_places[at + np.uint64(left)], 1)[0] = value
                # What lies past the last row or column must not keep a tile from stopping early.
                for row in range(tiles * ROWS):
                    for lane in range(LANES):
                        overlaps[row, lane] = 0 if row < rows and lane < lanes else least_overlap
                if least_overlap and not _strip_overlaps(*strip, np.int64(overlaps.ctypes.data), least_overlap):
                    units = column_units[start : start + lanes]
                    for row in range(rows):
                        _sum_lanes(job, entry, top + row, row_units[row], left + start, units, overlaps[row], scratch)


def products(part: int, parts: int, job: Any) -> None:
    """`job` is the operand with more rows, the other, the result's layout, biases, floors and least overlap."""
    wide, narrow = job[0], job[1]
    count, height, width, terms = len(wide[2]), len(wide[3]), len(narrow[3]), len(wide[4]) * wide[5]
    few, pairs = width <= _FEW, (terms + 1) // 2
    scratch = np.empty((3, terms), np.float32)
    # The zeros pad a row with an odd number of terms.
    group = np.zeros((width, terms) if few else (_GROUP, _PLANES * pairs), np.int32)
    panel_count = 0 if few else -(-min(width, max(256, _PACKED // terms)) // LANES)
    panels = np.empty((panel_count, _PLANES * pairs, LANES), np.int32)
    first, stop = _share(part, parts, count * height)
    for entry in range(first // height, -(-stop // height)):
        top, bottom = max(0, first - entry * height), min(height, stop - entry * height)
        if few:
            _dots(job, entry, top, bottom, scratch, group)
        else:
            _tiles(job, entry, top, bottom, scratch, group, panels)
