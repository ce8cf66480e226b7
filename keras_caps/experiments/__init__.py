"""Training runs, statistics, plots and reports."""

from keras_caps.experiments.errors import InputError

__all__ = [
    "InputError",
]
