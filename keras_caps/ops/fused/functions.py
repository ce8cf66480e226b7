"""Elementary functions of lanes, to within a few units of the last place."""

import math
from collections.abc import Sequence

from keras_caps.ops.fused.lanes import Lanes, lanes, maximum, on_bits, sqrt, where
from keras_caps.ops.vectors import SMALLEST_SQUARED_LENGTH

# Adding it rounds a float to a whole number, which is then its lowest bits.
_ROUNDER = 1.5 * 2**23
# The first part has so few bits that its product with an exponent is exact.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = lanes(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Lanes) -> Lanes:
    """For `x` up to 88."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * _LOG_2[0] - twos * _LOG_2[1]
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(8)])
    return where(x < -87, 0, series * on_bits(rounded, ("add", 127), ("shl", 23)))


def _log_of_ratio(x: Lanes) -> Lanes:
    """`log((1 + x) / (1 - x))`, for `x` within a third of zero."""
    return x * _polynomial(x * x, [2 / (2 * k + 1) for k in range(7)])


def log(x: Lanes) -> Lanes:
    """For positive `x`. Infinity gives NaN."""
    twos = on_bits(x, ("lshr", 23), ("or", 0x4B000000)) - (2**23 + 127)
    rest = on_bits(x, ("and", 0x7FFFFF), ("or", 0x3F800000))
    return twos * math.log(2) + _log_of_ratio((rest - 1) / (rest + 1)) + (x - x)


def sigmoid(x: Lanes) -> Lanes:
    small = exp(-maximum(x, -x))
    return where(x < 0, small, 1) / (1 + small)


def log_sigmoid(x: Lanes) -> Lanes:
    small = exp(-maximum(x, -x))
    return where(x < 0, x, 0) - _log_of_ratio(small / (2 + small))


def inverse_root(squared: Lanes) -> Lanes:
    """As `vectors.inverse_root`."""
    return where(squared < SMALLEST_SQUARED_LENGTH, 0, 1 / sqrt(squared))
