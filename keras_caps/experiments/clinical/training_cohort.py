"""An encoded cohort as the training jobs need it."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.settings import PHENOTYPING


class TrainingCohort(EncodedCohort):
    """Gives each model only the settings that it has."""

    def network(self, settings: Mapping[str, Any]) -> keras.Model:
        return super().network(PHENOTYPING.in_effect(settings))
