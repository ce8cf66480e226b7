"""A hypermodel for each task. Each holds its data, and trains as the examples do."""

import functools
import math
from typing import Any

import keras
import keras_tuner
from keras_tuner import HyperParameters

from keras_caps.experiments.clinical import scores
from keras_caps.experiments.clinical.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import fit_network
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps.experiments.images import classification as images
from keras_caps.experiments.runs.errors import Diverged
from keras_caps.experiments.runs.training import History
from keras_caps.experiments.shapes import grouping as shapes
from keras_caps.layers import ROUTINGS
from keras_caps.tuning.routing_space import routing_settings


class TaskHyperModel(keras_tuner.HyperModel):
    """`objective` is the validation score to give the tuner."""

    objective: keras_tuner.Objective

    def __init__(self, score: str, fixed: dict[str, Any]) -> None:
        super().__init__()
        self.objective = keras_tuner.Objective(score, "max")
        self.fixed = fixed

    def settings(self, hp: HyperParameters) -> dict[str, Any]:
        """A trial's settings, as the task's training function and flags name them."""
        searched = self._search(hp)
        if clash := sorted(searched.keys() & self.fixed.keys()):
            raise ValueError(
                "Expected a searched setting to be fixed through the tuner, by "
                f"`hp.Fixed`. Received: {', '.join(clash)} for the hypermodel"
            )
        return searched | self.fixed

    def fit(
        self,
        hp: HyperParameters,
        model: keras.Model,
        *,
        epochs: int | None = None,
        initial_epoch: int = 0,
        callbacks: list[keras.callbacks.Callback] | None = None,
        verbose: int | str = 1,
    ) -> dict[str, float]:
        """Trains one trial. Callbacks see it once, with its best epoch's weights."""
        settings = self.settings(hp)
        if epochs:
            settings["epochs"] = max(epochs - initial_epoch, 1)
        try:
            history = self._train(model, settings, bool(verbose))
        except Diverged as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        name, best = self.objective.name, history[int(history[-1]["best_epoch"]) - 1]
        if not math.isfinite(history[-1]["loss"] + best[name]):
            raise keras_tuner.errors.FailedTrialError("Training diverged.")
        logs = {name: best[name]}
        # This is how the tuner gets to save the trial's weights.
        listeners = keras.callbacks.CallbackList(callbacks, model=model)
        listeners.on_train_begin()
        listeners.on_epoch_end(0, logs)
        listeners.on_train_end(logs)
        return logs

    def _search(self, hp: HyperParameters) -> dict[str, Any]:
        raise NotImplementedError

    def _train(self, model: keras.Model, settings: dict, verbose: bool) -> History:
        raise NotImplementedError

    def _test(self, model: keras.Model) -> dict[str, Any]:
        raise NotImplementedError


def _learning_rate(hp: HyperParameters, usual: float) -> float:
    return hp.Float(
        "learning_rate", usual / 4, usual * 4, sampling="log", default=usual
    )


class PhenotypingHyperModel(TaskHyperModel):
    """Searches the phenotyping network.

    The objective is the validation AUROC of the cohort's primary label, or without
    one the micro AUROC. Beside those of `searchable_routing`, the hyperparameters are
    `primary_capsules`, `primary_dim`, `capsule_dim`, `dropout`, `capsule_dropout`
    and `learning_rate`.

    Args:
        cohort: The data. Its test split is not read.
        **fixed: Other settings of `train_phenotyping`, the same for every trial.
    """

    def __init__(self, cohort: Cohort, **fixed: Any) -> None:
        kind = "micro" if cohort.primary_label is None else "primary"
        super().__init__(f"val_{kind}_auroc", fixed)
        self.cohort = cohort
        self._steps = complete(fixed)["steps"]

    @functools.cached_property
    def _data(self) -> EncodedCohort:
        return EncodedCohort(self.cohort, self._steps)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_data"}

    def _search(self, hp: HyperParameters) -> dict[str, Any]:
        settings = routing_settings(hp, list(ROUTINGS))
        return (
            {"model": settings.pop("routing")}
            | settings
            | {
                "primary_capsules": hp.Choice("primary_capsules", [8, 16, 32]),
                "primary_dim": hp.Choice("primary_dim", [4, 8, 15], default=8),
                "capsule_dim": hp.Choice("capsule_dim", [8, 15], default=15),
                "dropout": hp.Choice("dropout", [0.1, 0.25, 0.4, 0.5], default=0.4),
                "capsule_dropout": hp.Choice(
                    "capsule_dropout", [0.0, 0.2, 0.4], default=0.2
                ),
                "learning_rate": _learning_rate(hp, 1e-3),
            }
        )

    def build(self, hp: HyperParameters) -> keras.Model:
        return self._data.network(complete(self.settings(hp)))

    def _train(self, model: keras.Model, settings: dict, verbose: bool) -> History:
        return fit_network(model, self._data, complete(settings), verbose=verbose)

    def _test(self, model: keras.Model) -> dict[str, Any]:
        cohort = self.cohort
        predicted = self._data.predict(model, "test")
        summary = scores.summary(cohort.test.labels, predicted, cohort.label_names)
        headline = {"test_micro_auroc": summary["micro"]["auroc"]}
        if cohort.primary_label is not None:
            primary = summary["labels"][cohort.primary_label]
            headline["test_primary_auroc"] = primary["auroc"]
        return headline | {"test": summary, "data": cohort.describe()}


class GroupingHyperModel(TaskHyperModel):
    """Searches the network that groups shapes.

    The objective is the validation AMI, so the search, unlike training, uses the
    true groups. Beside those of `searchable_routing`, for agglomerative and dynamic
    routing, the hyperparameters are `primary_dim`, `capsule_dim` and `learning_rate`.

    Args:
        splits: As for `train_grouping`. The test split is not read.
        **fixed: Other settings of `train_grouping`, the same for every trial.
    """

    def __init__(self, splits: images.ImageSplits, **fixed: Any) -> None:
        super().__init__("val_ami", fixed)
        self.splits = splits

    def _search(self, hp: HyperParameters) -> dict[str, Any]:
        return routing_settings(hp, ["agglomerative", "dynamic"]) | {
            "primary_dim": hp.Choice("primary_dim", [8, 16, 32], default=16),
            "capsule_dim": hp.Choice("capsule_dim", [8, 16, 32], default=16),
            "learning_rate": _learning_rate(hp, 5e-3),
        }

    def build(self, hp: HyperParameters) -> keras.Model:
        settings = shapes.GroupingSettings(**self.settings(hp))
        return shapes.build_grouping(self.splits, settings)

    def _train(self, model: keras.Model, settings: dict, verbose: bool) -> History:
        chosen = shapes.GroupingSettings(**settings)
        return shapes.fit_grouping(model, self.splits, chosen, verbose=verbose)

    def _test(self, model: keras.Model) -> dict[str, Any]:
        return {"test_ami": shapes.evaluate(model, *self.splits["test"])[1].mean()}


class ImageHyperModel(TaskHyperModel):
    """Searches an image classifier, by its validation accuracy.

    Beside those of `searchable_routing`, the hyperparameters are `capsule_types`,
    `capsule_dim`, `capsule_dropout` and `learning_rate`.

    Args:
        splits: As for `train_image_classifier`. The test images are not read.
        **fixed: Other settings of `train_image_classifier`, the same for every trial.
    """

    def __init__(self, splits: images.ImageSplits, **fixed: Any) -> None:
        super().__init__("val_accuracy", fixed)
        self.splits = splits

    def _search(self, hp: HyperParameters) -> dict[str, Any]:
        return routing_settings(hp, list(ROUTINGS)) | {
            "capsule_types": hp.Choice("capsule_types", [2, 4, 8], default=4),
            "capsule_dim": hp.Choice("capsule_dim", [4, 9, 16], default=16),
            "capsule_dropout": hp.Choice("capsule_dropout", [0.0, 0.1, 0.3]),
            "learning_rate": _learning_rate(hp, 5e-3),
        }

    def build(self, hp: HyperParameters) -> keras.Model:
        settings = images.ImageSettings(**self.settings(hp))
        return images.build_classifier(self.splits, settings)

    def _train(self, model: keras.Model, settings: dict, verbose: bool) -> History:
        chosen = images.ImageSettings(**settings)
        return images.fit_classifier(model, self.splits, chosen, verbose=verbose)[0]

    def _test(self, model: keras.Model) -> dict[str, Any]:
        return {"test_accuracy": images.accuracy(model, *self.splits["test"])}
