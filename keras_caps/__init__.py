"""Capsule layers for Keras 3."""

from keras_caps import compat, layers, losses, models, ops
from keras_caps.layers import *  # noqa: F403
from keras_caps.settings import VERSION as __version__  # noqa: F401

__all__ = ["compat", "layers", "losses", "models", "ops"]
__all__ += layers.__all__
