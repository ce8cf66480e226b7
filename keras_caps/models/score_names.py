"""Keeps, inside a saved model, what its scores mean and what it was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

FORMAT = 1


@keras.saving.register_keras_serializable("keras_caps")
class ScoreNames(keras.layers.Layer):
    """Passes scores through, and holds their names in its config.

    Given the encoded window too, it gives NaN for a stay that is not finite.

    Args:
        label_names: A name for each score.
        about: JSON values that describe the training data.
    """

    def __init__(
        self,
        label_names: Sequence[str],
        *,
        about: Mapping[str, Any] | None = None,
        format: int = FORMAT,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        if format > FORMAT:
            raise ValueError("This model was saved by a later version of keras-caps.")
        self.label_names = list(label_names)
        self.about = dict(about or {})

    def call(self, scores: Any, window: Any = None) -> Any:
        if window is None:
            return scores
        # TensorFlow's fused ReLU turns NaN into 0, and so into a plausible score.
        is_finite = ops.all(ops.abs(window) < np.inf, axis=(1, 2))
        return ops.where(is_finite[:, None], scores, np.nan)

    def save_own_variables(self, store: Any) -> None:
        if reading := self.about.get("source", {}).get("reading"):
            store["reading"] = np.array([reading])

    def load_own_variables(self, store: Any) -> None:
        # How tables are read goes with the weights, which may be of version 0.1.
        if "source" in self.about and "reading" not in set(store.keys()):
            source = self.about["source"].items()
            self.about["source"] = {k: v for k, v in source if k != "reading"}

    def compute_output_shape(self, scores_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return scores_shape

    def get_config(self) -> dict[str, Any]:
        own = {"label_names": self.label_names, "about": self.about, "format": FORMAT}
        return super().get_config() | own
