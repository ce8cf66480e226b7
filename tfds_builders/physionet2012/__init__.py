"""PhysioNet/CinC Challenge 2012: 48 hours of 12,000 ICU stays, open to everyone."""

from tfds_builders.physionet2012.builder import Physionet2012, prepare

__all__ = ["Physionet2012", "prepare"]
