"""The `keras-caps` command, and the flags that the examples share with it.

Nothing here loads TensorFlow before the flags have been read.
"""

from keras_caps_cli import declarations  # noqa: F401  (it must come first)
from keras_caps_cli.main import job

__all__ = ["job"]
