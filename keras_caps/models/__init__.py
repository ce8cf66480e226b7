"""The papers' networks, assembled from the public layers."""

from keras_caps.models.phenotyping import phenotyping_network
from keras_caps.models.series_encoding import SeriesEncoding

__all__ = [
    "SeriesEncoding",
    "phenotyping_network",
]
