from typing import Any

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.any_capsules import ActivationReader
from keras_caps.layers.base import saveable
from keras_caps.layers.labels import fit_scores, present_and_absent
from keras_caps.layers.non_finite import zero_or_nan
from keras_caps.ops.vectors import first_maximum


@saveable
class SelectCapsule(ActivationReader):
    """Keeps one capsule for a reconstruction decoder, and zeroes the rest.

    In training it keeps that of the label. At inference, or without labels, it keeps
    the most active. On a grid it keeps one at each position, as SegCaps's decoder
    needs. For squashed vectors, put `CapsulesFromVectors` before it.

    Call arguments:
        inputs: Capsules `[batch, *grid, capsules, dim]` and `[batch, *grid, capsules]`.
        labels: Class numbers `[batch, *grid]` or `[batch, *grid, 1]`, or one-hot or
            multi-hot `[batch, *grid, capsules]`, as for `losses.MarginLoss`. So a
            single capsule is kept for label 1 and not for 0, and an unknown label keeps
            none.

    Output shape:
        `[batch, *grid, capsules * dim]`: each pose times its activation, or zero.

    Example:

    >>> capsules = np.ones((2, 10, 16)), np.ones((2, 10))
    >>> layer = keras_caps.SelectCapsule()
    >>> tuple(layer(capsules, labels=np.array([3, 7]), training=True).shape)
    (2, 160)
    """

    def build(self, inputs_shape: Any, labels_shape: Any = None) -> None:
        self.compute_output_shape(inputs_shape, labels_shape)

    def call(
        self,
        inputs: Any,
        labels: Tensor | None = None,
        inputs_mask: Any = None,
        mask: Any = None,
        training: bool | None = None,
    ) -> Tensor:
        if labels is not None:
            labels = ops.convert_to_tensor(labels)
        shapes = capsules.shapes_of(inputs)
        batch, *_, width = self.compute_output_shape(
            shapes, None if labels is None else tuple(labels.shape)
        )
        # Keras names the mask after its argument once there are two tensor arguments.
        pose, activation = capsules.read_capsules(
            inputs, mask if inputs_mask is None else inputs_mask, self._wide_dtype
        )
        if labels is not None and training:
            chosen, _ = present_and_absent(self, labels, activation)
        elif batch == 0:  # Keras takes no maximum of an empty tensor.
            chosen = activation
        else:
            doubt = ops.sum(zero_or_nan(activation), axis=-1, keepdims=True)
            chosen = first_maximum(activation) + doubt
        kept = pose * ops.expand_dims(activation * chosen, -1)
        return self._narrow(ops.reshape(kept, (*ops.shape(activation)[:-1], width)))

    def compute_output_shape(
        self, inputs_shape: Any, labels_shape: Any = None
    ) -> tuple:
        (*leading, count, dim), _ = self._shapes(inputs_shape)
        if not isinstance(count, int):
            raise ValueError(
                "SelectCapsule expects a known number of capsules. "
                f"Received: input_shape={inputs_shape}"
            )
        if labels_shape is not None and not (
            capsules.is_lone(labels_shape)
            and fit_scores(labels_shape, (*leading, count))
        ):
            raise ValueError(
                f"SelectCapsule expects labels of shape {leading} or "
                f"{[*leading, count]}. Received: labels.shape={labels_shape}"
            )
        return *leading, count * dim
