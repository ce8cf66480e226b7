"""A hypermodel for each task. Each holds its data, and trains as the examples do."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import keras_tuner
from keras_tuner import HyperParameters

from keras_caps.experiments.clinical import comparison
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import (
    fit_network,
    recalibrate,
    risks_of,
)
from keras_caps.experiments.clinical.phenotyping_settings import (
    head_as_begun,
    model_to_hand_over,
    usual_preset,
)
from keras_caps.experiments.clinical.report import scores
from keras_caps.experiments.images import classification as images
from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import Diverged, InputError
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.settings import complete, schedule_epochs
from keras_caps.experiments.runs.training import History
from keras_caps.experiments.shapes import grouping as shapes
from keras_caps.models.phenotyping import CORE
from keras_caps.settings import ALGORITHMS, AVERAGE, IMAGES, PHENOTYPING, SHAPES, Task
from keras_caps.tuning import space
from keras_caps.tuning.trial import Execution


def _checked_routings(task: Task, names: Any, fixed: dict) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or not names or not {*names} <= {*ALGORITHMS}:
        raise InputError(
            f"`routings` must be a list of some of {tuple(ALGORITHMS)}. "
            f"Received: routings={names!r}"
        )
    if task.routing in fixed:
        raise InputError(f"Give `routings` to search or `{task.routing}`, not both.")
    return list(dict.fromkeys(names))


class TaskHyperModel(keras_tuner.HyperModel):
    """`objective` is the validation score to give the tuner."""

    objective: keras_tuner.Objective

    def __init__(self, task: Task, score: str, fixed: dict[str, Any]) -> None:
        super().__init__()
        self.objective = keras_tuner.Objective(score, "max")
        self.routings = _checked_routings(task, fixed.pop("routings", None), fixed)
        if not task.uses("transform", complete(task, fixed)):
            raise InputError(f"A search needs capsules. Received: {fixed}")
        self._task, self._preset = task, fixed.pop("preset", None)
        self.fixed = fixed
        # The values of the settings that are neither fixed nor searched.
        self.defaults = task.defaults(self._preset)
        self._policy = keras.config.dtype_policy().name

    def begin_search(self, resumed: Mapping[str, Any]) -> dict[str, Any]:
        """Takes on the settings that a search began with, and returns those to record.

        Args:
            resumed: The settings in the search's record; none if the search is new.
        """
        if resumed:
            self._preset = self._preset or resumed.get("preset")
            usual = self._task.defaults()
            self.defaults = {name: resumed.get(name, usual[name]) for name in usual}
            # The record's seed is the tuner's, and not that of training.
            self.defaults["seed"] = usual["seed"]
        self.routings = self.routings or resumed.get("routings")
        return {"preset": self._preset, "routings": self.routings} | self.fixed

    def declare_hyperparameters(self, hp: HyperParameters) -> None:
        fixed = self.fixed | {"preset": self._preset}
        space.declare(hp, self._task, fixed, self.routings)

    def settings(self, hp: HyperParameters) -> dict[str, Any]:
        """A trial's settings, as the task's training function and flags name them."""
        task = self._task
        # A tuner has declared its space, and a stored search must keep its own.
        if "routing" not in hp or "learning_rate" not in hp:
            self.declare_hyperparameters(hp)
        searched = space.drawn(hp, task)
        if clash := [k for k, v in searched.items() if self.fixed.get(k, v) != v]:
            raise ValueError(
                "Expected a setting to be given to the hypermodel or to the tuner. "
                f"Received: {', '.join(clash)} for both"
            )
        # A default is spelled out wherever training might choose another value.
        usual, presets = task.defaults(), task.presets.values()
        settings = {
            name: value
            for name, value in self.defaults.items()
            if value != usual[name] or any(name in preset for preset in presets)
        }
        settings |= searched | self.fixed
        # One of Hyperband's trials is the start of a full run, so that it can go on.
        whole = schedule_epochs(task.defaults() | settings)
        if epochs := hp.values.get("tuner/epochs"):
            settings["epochs"] = epochs
            if epochs < whole:
                settings["schedule_epochs"] = whole
        return {k: v for k, v in settings.items() if task.uses(k, settings)}

    def build(self, hp: HyperParameters) -> keras.Model:
        # KerasTuner clears Keras's session before each trial, and so the policy.
        if keras.config.dtype_policy().name == keras.config.floatx():
            keras.config.set_dtype_policy(self._policy)
        model = self._network(self._task.complete(self.settings(hp)))
        # A tuner that was given a loss or metrics reads this attribute to compile the
        # model. With it there, the user gets the clear refusal of `fit` instead.
        model.optimizer = None
        return model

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
        """Trains one trial, and returns the logs of the epoch that the task keeps."""
        execution = Execution(callbacks or [])
        settings = self._task.complete(self.settings(hp))
        settings["seed"] += execution.number
        checkpoint = execution.checkpoint()
        if epochs and not checkpoint:
            settings["epochs"] = max(epochs - initial_epoch, 1)
        with devices.scope_of(model):
            # KerasTuner has loaded a promoted trial's best weights. Training must start
            # from new ones, which the checkpoint replaces if there is one.
            if execution.number or "tuner/trial_id" in hp.values:
                fresh = self._network(settings).variables
                for variable, value in zip(model.variables, fresh, strict=True):
                    variable.assign(value)
            try:
                history = self._train(
                    model,
                    settings,
                    checkpoint=checkpoint,
                    callbacks=execution.callbacks,
                    verbose=bool(verbose),
                )
            except Diverged as error:
                raise keras_tuner.errors.FailedTrialError(str(error)) from error
        best = history[int(history[-1]["best_epoch"]) - 1]
        if not math.isfinite(history[-1]["loss"] + best[self.objective.name]):
            raise keras_tuner.errors.FailedTrialError("Training diverged.")
        logs = {name: value for name, value in best.items() if name != "routing_path"}
        execution.finish(model, history, logs)
        return logs

    def hand_over(self, winner: keras.Model, run: RunFolder) -> keras.Model:
        """What the task's training function would save, had it trained `winner`."""
        return winner

    def _network(self, settings: dict[str, Any]) -> keras.Model:
        raise NotImplementedError

    def _train(self, model: keras.Model, settings: dict, **options: Any) -> History:
        raise NotImplementedError

    def _test(self, model: keras.Model) -> dict[str, Any]:
        raise NotImplementedError


class PhenotypingHyperModel(TaskHyperModel):
    """Searches the phenotyping network.

    The objective is the validation AUROC of the cohort's primary label, or without
    one the micro AUROC. For a number it is the rank correlation.
    Beside those of `searchable_routing`, the hyperparameters are
    `primary_capsules`, `primary_dim`, `capsule_dim`, `dropout`, `capsule_dropout`
    and `learning_rate`.

    Args:
        cohort: The data. Its test split is not read.
        head: Your own capsules, as `phenotyping_network` takes them. A search
            resumes only with the same layers.
        **fixed: Settings of `train_phenotyping`, which are then not searched.
            Also `routings`, a list of the routings to choose from.
    """

    def __init__(
        self, cohort: Cohort, *, head: Callable[..., Any] | None = None, **fixed: Any
    ) -> None:
        kind = "micro" if cohort.primary_label is None else "primary"
        is_number = cohort.primary_label in cohort.kinds.kinds or not cohort.kinds.risks
        score = "val_spearman" if is_number else f"val_{kind}_auroc"
        super().__init__(PHENOTYPING, score, fixed)
        self.cohort, self._head = cohort, head
        steps = fixed.get("steps") or cohort.steps or self.defaults["steps"]
        self._data = EncodedCohort(cohort, steps)

    def declare_hyperparameters(self, hp: HyperParameters) -> None:
        super().declare_hyperparameters(hp)
        # As a part of the space, the steps stay with a tuner's stored trials.
        if self.cohort.steps and "steps" not in self.fixed:
            hp.Fixed("steps", self.cohort.steps)

    def begin_search(self, resumed: Mapping[str, Any]) -> dict[str, Any]:
        hand_over = model_to_hand_over(self.cohort, "spectral", None, resumed)
        if not resumed:
            self.cohort.check_learnable()
            self._preset = self._preset or usual_preset(self.cohort, hand_over)
            self.defaults = PHENOTYPING.defaults(self._preset)
        recorded = super().begin_search(resumed)
        reading = resumed.get("reading", self.cohort.reading)
        self.cohort = self.cohort.with_reading(reading)
        self._data = EncodedCohort(self.cohort, self._data.steps)
        self._head, own_network = head_as_begun(self._head, resumed), None
        if self._head:
            # The first trial's network stands for those of all trials.
            own_network = network_digest(self.build(HyperParameters()).get_layer(CORE))
        return recorded | {
            "reading": reading,
            "own_network": own_network,
            "recalibrated": resumed.get("recalibrated", True),
            "hand_over": hand_over,
        }

    def hand_over(self, winner: keras.Model, run: RunFolder) -> keras.Model:
        if run.settings["recalibrated"]:
            winner = recalibrate(winner, self._data)
        if run.settings["hand_over"] == AVERAGE:
            models = comparison.Comparison(winner, self._data, AVERAGE).models()
            comparison.save_models(run, models)
            return models[AVERAGE]
        return winner

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": EncodedCohort(self.cohort, self._data.steps)}

    def _network(self, settings: dict[str, Any]) -> keras.Model:
        if settings["steps"] != self._data.steps:
            self._data = EncodedCohort(self.cohort, settings["steps"])
        return self._data.network(settings, self._head)

    def _train(self, model: keras.Model, settings: dict, **options: Any) -> History:
        return fit_network(model, self._data, settings, **options)

    def _test(self, model: keras.Model) -> dict[str, Any]:
        cohort = self.cohort
        predicted = risks_of(model, self._data, "test")
        names = cohort.label_names, cohort.kinds.kinds
        summary = scores.summary(cohort.test.labels, predicted, *names)
        headline = {"test_micro_auroc": summary["micro"]["auroc"]}
        for name, found in summary.get("numbers", {}).items():
            headline[f"test_spearman of {name}"] = found["spearman"]
        if cohort.primary_label in summary["labels"]:
            primary = summary["labels"][cohort.primary_label]
            headline["test_primary_auroc"] = primary["auroc"]
        return headline | {"test": summary, "data": cohort.describe()}


class GroupingHyperModel(TaskHyperModel):
    """Searches the network that groups shapes.

    The objective is the validation AMI, so the search, unlike training, uses the
    true groups. Beside those of `searchable_routing`, for agglomerative and dynamic
    routing, the hyperparameters are `temperature_start`, `primary_dim`, `capsule_dim`
    and `learning_rate`.

    Args:
        splits: As for `train_grouping`. The test split is not read.
        **fixed: Settings of `train_grouping`, which are then not searched.
            Also `routings`, a list of the routings to choose from.
    """

    def __init__(self, splits: images.ImageSplits, **fixed: Any) -> None:
        super().__init__(SHAPES, "val_ami", fixed)
        self.splits = splits

    def _network(self, settings: dict[str, Any]) -> keras.Model:
        return shapes.build_grouping(self.splits, settings)

    def _train(self, model: keras.Model, settings: dict, **options: Any) -> History:
        return shapes.fit_grouping(model, self.splits, settings, **options)

    def _test(self, model: keras.Model) -> dict[str, Any]:
        return {"test_ami": shapes.evaluate(model, *self.splits["test"])[1].mean()}


class ImageHyperModel(TaskHyperModel):
    """Searches an image classifier, by its validation accuracy.

    Beside those of `searchable_routing`, the hyperparameters are `capsule_types`,
    `capsule_dim`, `capsule_dropout` and `learning_rate`.

    Args:
        splits: As for `train_image_classifier`. The test images are not read.
        **fixed: Settings of `train_image_classifier`, which are then not searched.
            Also `routings`, a list of the routings to choose from.
    """

    def __init__(self, splits: images.ImageSplits, **fixed: Any) -> None:
        super().__init__(IMAGES, "val_accuracy", fixed)
        self.splits = splits

    def _network(self, settings: dict[str, Any]) -> keras.Model:
        return images.build_classifier(self.splits, settings)

    def _train(self, model: keras.Model, settings: dict, **options: Any) -> History:
        return images.fit_classifier(model, self.splits, settings, **options)[0]

    def _test(self, model: keras.Model) -> dict[str, Any]:
        return {"test_accuracy": images.accuracy(model, *self.splits["test"])}
