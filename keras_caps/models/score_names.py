"""Keeps, inside a saved model, what its scores mean and what it was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

FORMAT = 1


@keras.saving.register_keras_serializable("keras_caps")
class ScoreNames(keras.layers.Layer):
    """Passes scores through unchanged, and holds their names in its config.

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

    def call(self, scores: Any) -> Any:
        return scores

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return shape

    def get_config(self) -> dict[str, Any]:
        own = {"label_names": self.label_names, "about": self.about, "format": FORMAT}
        return super().get_config() | own
