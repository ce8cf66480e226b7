"""The models that a run compares: its network, two baselines, and their average."""

from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical import baselines
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import risks_of
from keras_caps.experiments.clinical.report import risks
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.models.phenotyping import CORE, with_core
from keras_caps.models.recalibration import LogitAverage, fit_average, with_lines
from keras_caps.models.score_names import decoded
from keras_caps.settings import AVERAGE

MODELS = "models"
AVERAGE_METHOD = (
    "The average is a weighted mean of the other models' logits. Their weights are "
    "equal, except as far as the validation stays show that one of them is better."
)
_TITLES = {
    AVERAGE: "average of the models",
    "logistic": "logistic regression",
    "trees": "gradient-boosted trees",
    "gru": "GRU network",
    "conv": "convolutional network",
    "em": "EM capsules",
}
_STAYS_AT_ONCE = 512


def model_title(name: str) -> str:
    """What a report calls the model of this name."""
    return _TITLES.get(name, f"{name} capsules")


def titled(by_name: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {model_title(name): found for name, found in by_name.items()}


def model_file(name: str) -> str:
    return f"{MODELS}/{name}.keras"


def save_models(folder: RunFolder, models: Mapping[str, keras.Model]) -> None:
    for name, model in models.items():
        with folder.writing(model_file(name)) as path:
            model.save(path)


class Baselines:
    """The baselines, fitted to training stays and recalibrated on validation stays.

    Args:
        train: The training stays.
        held: The validation stays.
        kinds: The labels' kinds.
        outputs: How scores become predictions, from `kinds.outputs`.
        without: The names of baselines to leave out.
    """

    def __init__(
        self,
        train: baselines.Stays,
        held: baselines.Stays,
        kinds: LabelKinds,
        outputs: Mapping[str, Any],
        without: Collection[str] = (),
    ) -> None:
        self._outputs = outputs
        fits = baselines.FITS.items()
        self.layers = {
            name: fit(train, held) for name, fit in fits if name not in without
        }
        self._lines = {
            name: risks.calibration_lines(found, train.targets, held.targets, kinds)
            for name, found in self.scores(held.summaries).items()
        }

    def scores(self, summaries: np.ndarray) -> dict[str, np.ndarray]:
        """Each baseline's scores before recalibration."""
        parts = np.array_split(summaries, -(-len(summaries) // _STAYS_AT_ONCE))
        return {
            name: np.concatenate([_applied(layer, part) for part in parts])
            for name, layer in self.layers.items()
        }

    def predictions(self, summaries: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: predictions_of(found, self._lines[name], self._outputs)
            for name, found in self.scores(summaries).items()
        }

    def models(
        self, like: keras.Model, about: Mapping[str, Any] | None = None
    ) -> dict[str, keras.Model]:
        """Whole models, which read and encode stays as the model `like` does."""

        def whole(name: str) -> keras.Model:
            model = with_core(like, lambda x: self.layers[name](x[1]), name, about)
            return with_lines(model, self._lines[name])

        return {name: whole(name) for name in self.layers}

    @classmethod
    def of(cls, data: EncodedCohort, without: Collection[str] = ()) -> "Baselines":
        train, held = data.summarized("train"), data.summarized("validation")
        return cls(train, held, data.cohort.kinds, data.outputs, without)


class Comparison:
    """A trained network, and the models that stand beside it.

    Every result is by name, and starts with the model that is handed over.

    Args:
        network: A model of `data.network`, trained and perhaps recalibrated.
        data: Its cohort.
        hand_over: `"average"` or `"network"`.
    """

    def __init__(
        self, network: keras.Model, data: EncodedCohort, hand_over: str
    ) -> None:
        self._network, self._data = network, data
        self._baselines = Baselines.of(data, without=[network.name])
        self._average = None
        if hand_over == AVERAGE:
            scores = self._member_scores("validation")
            lines = np.stack([data.calibration_lines(found) for found in scores])
            self._average = average = LogitAverage()
            average.build([found.shape for found in scores])
            targets = data.targets("validation")
            average.set_weights(fit_average(np.stack(scores), lines, targets))
            self._lines = data.calibration_lines(_applied(average, scores))

    def _member_scores(self, split: str) -> list[np.ndarray]:
        of_baselines = self._baselines.scores(self._data.inputs(split)[1])
        return [self._data.predict(self._network, split), *of_baselines.values()]

    def test_predictions(self) -> dict[str, np.ndarray]:
        data, found = self._data, {}
        if self._average:
            scores = _applied(self._average, self._member_scores("test"))
            found[AVERAGE] = predictions_of(scores, self._lines, data.outputs)
        found[self._network.name] = risks_of(self._network, data, "test")
        return found | self._baselines.predictions(data.inputs("test")[1])

    def models(self) -> dict[str, keras.Model]:
        network, found = self._network, {}
        if average := self._average:

            def score(inputs: list[Any]) -> Any:
                others = [layer(inputs[1]) for layer in self._baselines.layers.values()]
                return average([network.get_layer(CORE).output, *others])

            found[AVERAGE] = with_lines(with_core(network, score, AVERAGE), self._lines)
        return found | {network.name: network} | self._baselines.models(network)


def predictions_of(
    scores: np.ndarray, lines: np.ndarray, outputs: Mapping[str, Any]
) -> np.ndarray:
    """What a model makes of its core's `scores`, when it is recalibrated by `lines`."""
    return keras.ops.convert_to_numpy(decoded(risks.along(lines, scores), outputs))


def _applied(layer: keras.Layer, inputs: Any) -> np.ndarray:
    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)
    return keras.ops.convert_to_numpy(layer(tensors))
