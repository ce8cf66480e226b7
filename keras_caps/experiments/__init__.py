"""Training runs, statistics, plots and reports."""

from keras_caps.experiments.cohort import Cohort
from keras_caps.experiments.errors import InputError
from keras_caps.experiments.images import train_image_classifier
from keras_caps.experiments.phenotyping import train_phenotyping
from keras_caps.experiments.prediction import predict_labels, predict_poses
from keras_caps.experiments.routing_plots import plot_couplings, plot_pose_variations
from keras_caps.experiments.shapes import train_grouping
from keras_caps.experiments.shapes_score import grouping_scores
from keras_caps.experiments.study.plan import study_phenotyping

__all__ = [
    "plot_couplings",
    "plot_pose_variations",
    "grouping_scores",
    "train_grouping",
    "train_image_classifier",
    "Cohort",
    "InputError",
    "predict_labels",
    "predict_poses",
    "study_phenotyping",
    "train_phenotyping",
]
