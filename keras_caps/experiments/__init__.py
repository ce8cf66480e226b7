"""Training runs, statistics, plots and reports."""

from keras_caps.experiments.cohort import Cohort
from keras_caps.experiments.errors import InputError
from keras_caps.experiments.phenotyping import train_phenotyping
from keras_caps.experiments.prediction import predict_labels, predict_poses
from keras_caps.experiments.study.plan import study_phenotyping

__all__ = [
    "Cohort",
    "InputError",
    "predict_labels",
    "predict_poses",
    "study_phenotyping",
    "train_phenotyping",
]
