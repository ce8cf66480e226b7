"""A cohort encoded once, so that no training step repeats the preprocessing."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical import baselines
from keras_caps.experiments.clinical.data import splitting, variable_profiles
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.data.label_kinds import as_targets
from keras_caps.experiments.clinical.data.rules import FIRST_READING
from keras_caps.experiments.clinical.data.windows import (
    last_windows,
    pick,
    predict_in_batches,
)
from keras_caps.experiments.clinical.report import risks, scores
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.phenotyping import CORE, WINDOW, phenotyping_network
from keras_caps.models.score_names import decoded
from keras_caps.models.series_encoding import SeriesEncoding
from keras_caps.settings import PHENOTYPING

# Plenty for 19 quantiles, and it bounds the memory that `adapt` takes.
_STAYS_TO_ADAPT = 8192


class EncodedCohort:
    """Builds networks for a cohort, and holds the inputs of their cores.

    Args:
        cohort: The data.
        steps: How many of a stay's last steps the networks read.
        threshold: The risk from which their reports flag a stay, if one was chosen.
    """

    def __init__(
        self, cohort: Cohort, steps: int, threshold: float | None = None
    ) -> None:
        self.cohort = cohort
        self.steps = steps
        self._threshold = threshold
        self.carried = cohort.carried
        self._patients = splitting.patients_in(cohort.stays, "train")
        self.outputs = cohort.kinds.outputs(
            cohort.train.labels, self._patients, cohort.smallest_group
        )
        self._inputs: dict[str, list[np.ndarray]] = {}

    @functools.cached_property
    def encoding(self) -> SeriesEncoding:
        cohort = self.cohort
        encoding = SeriesEncoding(
            len(cohort.channel_names),
            measured=list(cohort.continuous.values()),
            mask_channels=cohort.mask_channels,
            name="encoding",
        )
        series, patients = self._some_training_stays()
        encoding.adapt(self._windows(series), patients, cohort.smallest_group)
        return encoding

    def _some_training_stays(self) -> tuple[Sequence[np.ndarray], np.ndarray]:
        """Their series and their patients."""
        series = self.cohort.train.series
        stride = -(-len(series) // _STAYS_TO_ADAPT)
        return series[::stride], self._patients[::stride]

    @functools.cached_property
    def _about(self) -> dict[str, Any]:
        cohort = self.cohort
        about = {
            "data": cohort.name,
            "simulated": cohort.simulated,
            "channel_names": cohort.channel_names,
            "source": cohort.source,
            "thresholds": self.thresholds,
        }
        if cohort.primary_label is not None:
            about["primary_label"] = cohort.primary_label
        if cohort.kinds.kinds:
            about |= {"kinds": cohort.kinds.kinds, "outputs": self.outputs}
        if "variables" in cohort.source:
            series, patients = self._some_training_stays()
            means = variable_profiles.stay_means(
                series, self.steps, self.carried, self.encoding
            )
            about["profile"] = variable_profiles.as_stored(
                means, self.encoding, patients
            )
        return about

    @functools.cached_property
    def thresholds(self) -> dict[str, float]:
        """By label, the risk from which a report counts a stay as flagged."""
        cohort, kinds = self.cohort, self.cohort.kinds
        if self._threshold:
            return {kinds.names[i]: self._threshold for i in kinds.risks}
        patients = splitting.patient_numbers(cohort.stays.query("split != 'test'"))
        labels = cohort.train.labels, cohort.validation.labels
        return risks.default_thresholds(*labels, kinds, patients)

    def calibration_lines(self, scores: np.ndarray) -> np.ndarray:
        """The lines that recalibrate a model's `scores` of the validation split."""
        labels = self.cohort.train.labels, self.cohort.validation.labels
        return risks.calibration_lines(scores, *labels, self.cohort.kinds)

    def summarized(self, split: str) -> baselines.Stays:
        """A split as the baselines learn from it."""
        patients = splitting.patients_in(self.cohort.stays, split)
        return baselines.Stays(self.inputs(split)[1], self.targets(split), patients)

    def targets(self, split: str) -> np.ndarray:
        """The split's labels as a core learns them: a number as its rank."""
        return as_targets(getattr(self.cohort, split).labels, self.outputs)

    def decoded(self, found: np.ndarray) -> np.ndarray:
        if not self.cohort.kinds.kinds:
            return found
        return keras.ops.convert_to_numpy(decoded(found, self.outputs))

    def constant(self, stays: int) -> np.ndarray:
        """Each label's frequency in training, or a number's median, for every stay."""
        return self.decoded(scores.label_frequencies(self.targets("train"), stays))

    def _windows(self, series: Sequence[np.ndarray]) -> np.ndarray:
        return last_windows(series, self.steps, self.carried)

    @functools.cached_property
    def _encoder(self) -> keras.Model:
        window = keras.Input((self.steps, self.encoding.channels))
        return keras.Model(window, self.encoding(window))

    def inputs(self, split: str) -> list[np.ndarray]:
        """The encoded windows and the summaries of a split."""
        if split not in self._inputs:
            series = getattr(self.cohort, split).series
            self._inputs[split] = predict_in_batches(
                self._encoder,
                lambda rows: self._windows(pick(series, rows)),
                len(series),
                size=32,
            )
        return self._inputs[split]

    def network(self, settings: Mapping[str, Any], head: Any = None) -> keras.Model:
        """A new, untrained model, the same for the same complete `settings`."""
        cohort = self.cohort
        # A copy, so that weights loaded into one network change no other.
        encoding = SeriesEncoding.from_config(self.encoding.get_config())
        encoding.set_weights(self.encoding.get_weights())
        settings, about = PHENOTYPING.in_effect(settings), self._about
        keras.utils.set_random_seed(int(settings["seed"]))
        options = {one.name: settings[one.name] for one in PHENOTYPING.network}
        options |= {"steps": self.steps, "head": head}
        try:
            model = phenotyping_network(
                encoding, cohort.label_names, about=about, **options
            )
        except ValueError as error:
            # For example, a matrix transform needs a pose whose size is a square.
            raise InputError(f"The network cannot be built. {error}") from error
        model.get_layer(WINDOW).carry(self.carried)
        return model

    def batches(self, size: int, seed: int, epoch: int) -> Any:
        """Gathers each batch when it is due, so the split is never copied whole."""
        import tensorflow as tf

        arrays = [*self.inputs("train"), self.targets("train")]
        order = np.random.default_rng([seed, epoch]).permutation(len(arrays[0]))

        # Not a `PyDataset`: TensorFlow's generators make the process's allocator
        # give memory back at once, which slows every later step.
        def gather(rows: Any) -> tuple[Any, Any]:
            parts = tf.numpy_function(
                lambda rows: [x[rows] for x in arrays],
                [rows],
                [tf.as_dtype(x.dtype) for x in arrays],
            )
            *inputs, labels = (
                tf.ensure_shape(part, (None, *x.shape[1:]))
                for part, x in zip(parts, arrays, strict=True)
            )
            return tuple(inputs), labels

        return tf.data.Dataset.from_tensor_slices(order).batch(size).map(gather)

    def apply(self, model: keras.Model, split: str) -> np.ndarray:
        """The output on a split of a model that takes encoded inputs."""
        parts = self.inputs(split)
        return predict_in_batches(
            model, lambda rows: [part[rows] for part in parts], len(parts[0])
        )[0]

    def predict(self, model: keras.Model, split: str) -> np.ndarray:
        """The core's scores on a split of a model made by `network`."""
        return self.as_read_by(model).apply(model.get_layer(CORE), split)

    def as_read_by(self, model: keras.Model) -> "EncodedCohort":
        """The cohort as `model` reads it, given the weights of an older trial."""
        is_earlier = self.carried and not model.get_layer(WINDOW).carried
        return self._without_carrying if is_earlier else self

    @functools.cached_property
    def _without_carrying(self) -> "EncodedCohort":
        return EncodedCohort(self.cohort.with_reading(FIRST_READING), self.steps)
