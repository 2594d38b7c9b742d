"""The arithmetic of docs/exact.md in Python's integers and fractions. It shares no code with the product."""

import math
import struct
from fractions import Fraction


def float32(value):
    try:
        return struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def scale(row, floor):
    mantissa, exponent = math.frexp(max(floor, *map(abs, row)))
    return Fraction(2) ** (exponent - (mantissa == 0.5))


def quantise(row, bits, floor):
    unit = scale(row, floor) / 2**bits
    return [round(Fraction(each) / unit) for each in row], unit


def product(left, right, bias=0.0, floor=2.0**-100, least_overlap=2**18):
    if not all(map(math.isfinite, left + right)):
        return math.nan
    (first, first_unit), (second, second_unit) = quantise(left, 23, 2.0**-100), quantise(right, 23, floor)
    overlap = sum((abs(a) >> 12) * (abs(b) >> 12) for a, b in zip(first, second, strict=True))
    if overlap < least_overlap and min(first_unit, second_unit) > 2.0**-123:
        return float32(total([float32(a * b) for a, b in zip(left, right, strict=True)]) + bias)
    return float32(float(sum(a * b for a, b in zip(first, second, strict=True)) * first_unit * second_unit) + bias)


def total(row):
    if not all(map(math.isfinite, row)):
        return sum(each for each in row if not math.isfinite(each))
    integers, unit = quantise(row, 36, 2.0**-149)
    return float(sum(integers) * unit)


def exp(x):
    x, power = min(112.0, max(-112.0, x)) / 1024, 1 / 720
    for factorial in (120, 24, 6, 2, 1, 1):
        power = power * x + 1 / factorial
    for _ in range(10):
        power *= power
    return float32(power)


def attention(query, keys, values):
    """One query and only the keys that it sees."""
    scaled = [float32(each * float32(1 / math.sqrt(len(query)))) for each in query]
    scores = [product(scaled, key) for key in keys]
    weights = [exp(float32(each - max(scores))) for each in scores]
    scales = [float(scale(row, 2.0**-100)) for row in values]
    folded = [float32(weight * each) for weight, each in zip(weights, scales, strict=True)]
    columns = zip(*([each / size for each in row] for row, size in zip(values, scales, strict=True)), strict=True)
    return [float32(product(folded, list(column), 0.0, 1.0, 2**14) / float32(total(weights))) for column in columns]
