"""KerasTuner search spaces for capsule networks."""

from keras_caps.tuning.hypermodels import (
    GroupingHyperModel,
    ImageHyperModel,
    PhenotypingHyperModel,
)
from keras_caps.tuning.space import searchable_routing

__all__ = [
    "GroupingHyperModel",
    "ImageHyperModel",
    "PhenotypingHyperModel",
    "searchable_routing",
]
