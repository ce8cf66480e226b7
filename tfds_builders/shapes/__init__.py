"""Generated images of three overlapping shapes, for grouping without labels."""

from tfds_builders.shapes.builder import Shapes, prepare

__all__ = ["Shapes", "prepare"]
