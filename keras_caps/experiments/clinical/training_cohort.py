"""An encoded cohort as the training jobs need it."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.runs import devices
from keras_caps.settings import PHENOTYPING


class TrainingCohort(EncodedCohort):
    """Gives each model only the settings that it has, and works on several devices."""

    def network(self, settings: Mapping[str, Any]) -> keras.Model:
        return super().network(PHENOTYPING.in_effect(settings))

    def inputs(self, split: str) -> list[np.ndarray]:
        devices.predict_each_row_once(self._encoder)
        return super().inputs(split)

    def apply(self, model: keras.Model, split: str) -> np.ndarray:
        devices.predict_each_row_once(model)
        return super().apply(model, split)
