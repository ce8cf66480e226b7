"""Keeps, inside a saved model, what its scores mean and what it was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

# Format 2 has classes or numbers, which a reader of format 1 would not decode.
FORMAT = 2


@keras.saving.register_keras_serializable("keras_caps")
class ScoreNames(keras.layers.Layer):
    """Holds the scores' names in its config, and decodes classes and numbers.

    Given the encoded window too, it gives NaN for a stay that is not finite.

    Args:
        label_names: A name for each score.
        about: JSON values that describe the training data. Its `"outputs"`, if it has
            any, are as `decoded` takes them. The columns in its `"unlearned"` are NaN.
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
        if "outputs" in self.about:
            scores = decoded(scores, self.about["outputs"])
        if unlearned := self.about.get("unlearned"):
            is_unlearned = np.isin(range(len(self.label_names)), list(unlearned))
            scores = ops.where(is_unlearned, np.nan, scores)
        if window is None:
            return scores
        # TensorFlow's fused ReLU turns NaN into 0, and so into a plausible score.
        is_finite = ops.all(ops.abs(window) < np.inf, axis=(1, 2))
        return ops.where(is_finite[:, None], scores, np.nan)

    def save_own_variables(self, store: Any) -> None:
        if reading := self.about.get("source", {}).get("reading"):
            store["reading"] = np.array([reading])

    def load_own_variables(self, store: Any) -> None:
        # The rules for reading tables go with the weights, which may be of an earlier
        # release than the model that they are loaded into.
        if "source" in self.about:
            source = {k: v for k, v in self.about["source"].items() if k != "reading"}
            if "reading" in set(store.keys()):
                source["reading"] = int(store["reading"][0])
            self.about["source"] = source

    def compute_output_shape(self, scores_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return scores_shape

    def get_config(self) -> dict[str, Any]:
        own = {"label_names": self.label_names, "about": self.about}
        format = FORMAT if "outputs" in self.about else 1
        return super().get_config() | own | {"format": format}


def decoded(scores: Any, outputs: Mapping[str, Any]) -> Any:
    """Turns `[batch, labels]` from 0 to 1 into predictions.

    The columns of each list in `outputs["classes"]` are scaled to sum to 1. Each of
    `outputs["numbers"]` takes its `"column"` from `"ranks"` to `"values"`.
    """
    columns = ops.unstack(ops.convert_to_tensor(scores, "float32"), axis=1)
    for group in outputs["classes"]:
        shares = [columns[i] + 1e-12 for i in group]
        total = sum(shares)
        for i, share in zip(group, shares, strict=True):
            columns[i] = share / total
    for scale in outputs["numbers"]:
        ranks, values = (np.array(scale[k], "float32") for k in ("ranks", "values"))
        starts, widths, rises = map(
            ops.convert_to_tensor, (ranks[:-1], np.diff(ranks), np.diff(values))
        )
        covered = (columns[scale["column"]][:, None] - starts) / widths
        rise = ops.sum(ops.clip(covered, 0, 1) * rises, axis=1)
        columns[scale["column"]] = rise + float(values[0])
    return ops.stack(columns, axis=1)
