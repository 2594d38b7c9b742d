"""The exact arithmetic, as docs/exact.md defines it. Users store its hashes: a changed bit needs a new VERSION."""

VERSION = 2
VERSIONS = (1, 2)
PRODUCT_BITS = 23
SUM_BITS = 36
DIGIT_BITS = 12
"""Kernels cut each integer into two digits, so that their own sums stay exact."""
MOST_PRODUCTS = 2**17 - 1
MOST_TERMS = 2**26
PRODUCT_FLOOR = 2.0**-100
SUM_FLOOR = 2.0**-149
LEAST_OVERLAP = 2**18
"""Two rows' overlap is the dot product of their integers' magnitudes, each without its low digit. It is small where
the large values of one meet small values of the other, and then the integers have lost the terms that matter. From
version 2, such a product is the sum of its float32 terms. This is 1/16 of the overlap of two values at their scales."""
LEAST_ATTENTION_OVERLAP = 2**14
"""For attention's weights and values, where a single term often decides."""
