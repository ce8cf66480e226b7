"""Stand-ins for widely copied capsule layers, with their arguments and their weights.

Each takes and returns one tensor of vectors, as its original does.
"""

from keras_caps.compat import bojone, guo, kaggle

__all__ = ["bojone", "guo", "kaggle"]
