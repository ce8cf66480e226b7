"""The papers' networks, assembled from the public layers."""

from keras_caps.models.banded_conv import BandedConv2D
from keras_caps.models.blank_preserving_norm import BlankPreservingNorm
from keras_caps.models.boosted_trees import BoostedTrees
from keras_caps.models.grouping import grouping_network
from keras_caps.models.images import image_network, with_decoder
from keras_caps.models.object_finder import ObjectFinder
from keras_caps.models.occlusion import Occlusion
from keras_caps.models.phenotyping import phenotyping_network
from keras_caps.models.recalibration import recalibrated
from keras_caps.models.series_encoding import SeriesEncoding
from keras_caps.models.several_objects import several_objects_network
from keras_caps.models.stamp import Stamp

__all__ = [
    "grouping_network",
    "BandedConv2D",
    "Stamp",
    "Occlusion",
    "image_network",
    "with_decoder",
    "BlankPreservingNorm",
    "ObjectFinder",
    "several_objects_network",
    "SeriesEncoding",
    "phenotyping_network",
    "recalibrated",
    "BoostedTrees",
]
