"""Training runs, statistics, plots and reports."""

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.data.datasets import load_cohort
from keras_caps.experiments.clinical.evaluation import evaluate_model
from keras_caps.experiments.clinical.explanation import explain_model
from keras_caps.experiments.clinical.phenotyping import train_phenotyping
from keras_caps.experiments.clinical.prediction import predict_labels, predict_poses
from keras_caps.experiments.clinical.study.plan import study_phenotyping
from keras_caps.experiments.images.classification import train_image_classifier
from keras_caps.experiments.images.datasets import load_images, load_shapes
from keras_caps.experiments.objects.plots import plot_objects
from keras_caps.experiments.objects.recognition import train_several_objects
from keras_caps.experiments.routing_plots import plot_couplings, plot_pose_variations
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.shapes.grouping import train_grouping
from keras_caps.experiments.shapes.score import grouping_scores

__all__ = [
    "plot_couplings",
    "plot_pose_variations",
    "grouping_scores",
    "train_grouping",
    "train_image_classifier",
    "plot_objects",
    "train_several_objects",
    "Cohort",
    "InputError",
    "evaluate_model",
    "explain_model",
    "load_cohort",
    "load_images",
    "load_shapes",
    "predict_labels",
    "predict_poses",
    "study_phenotyping",
    "train_phenotyping",
]
