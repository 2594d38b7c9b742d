"""The exact arithmetic, as docs/exact.md defines it. Users store its hashes: a changed bit needs a new VERSION."""

VERSION = 1
PRODUCT_BITS = 23
SUM_BITS = 36
DIGIT_BITS = 12
"""Kernels cut each integer into two digits, so that their own sums stay exact."""
MOST_PRODUCTS = 2**17 - 1
MOST_TERMS = 2**26
PRODUCT_FLOOR = 2.0**-100
SUM_FLOOR = 2.0**-149
