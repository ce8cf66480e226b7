"""The `keras-caps` command, and its flags for a script of your own.

Nothing here loads TensorFlow before the flags have been read.
"""

from keras_caps_cli import declarations  # noqa: F401  (it must come first)
from keras_caps_cli.cohorts import load_cohort
from keras_caps_cli.main import job, settings

__all__ = ["job", "load_cohort", "settings"]
