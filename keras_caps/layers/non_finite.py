"""Keeps a non-finite input from becoming a plausible output."""

from keras import ops

from keras_caps.backend import Tensor


def zero_or_nan(x: Tensor) -> Tensor:
    """0 where `x` is finite and NaN elsewhere, to add to what would hide an infinity.

    It holds no NaN as a constant, which a quantised export could not represent.
    """
    return ops.stop_gradient(x - x)
