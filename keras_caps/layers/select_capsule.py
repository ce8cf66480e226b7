from typing import Any

from keras import ops

from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor
from keras_caps.ops.vectors import first_maximum


@saveable
class SelectCapsule(CapsuleLayer):
    """Keeps one capsule for a reconstruction decoder, and zeroes the rest.

    In training it keeps that of the label. At inference, or without labels, it keeps
    the most active.

    Call arguments:
        inputs: Capsules `[batch, capsules, dim]` and `[batch, capsules]`.
        labels: Class numbers `[batch]` or `[batch, 1]`, or one-hot `[batch, capsules]`.

    Output shape:
        `[batch, capsules * dim]`: each pose times its activation, or zero.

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
        # Keras names the mask after its argument once there are two tensor arguments.
        _, width = self.compute_output_shape(
            capsules.shapes_of(inputs), None if labels is None else tuple(labels.shape)
        )
        pose, activation = capsules.read_capsules(
            inputs, mask if inputs_mask is None else inputs_mask, self._wide_dtype
        )
        count = pose.shape[1]
        if labels is None or not training:
            labels = first_maximum(activation)
        elif len(labels.shape) == 1 or labels.shape[1] != count or count == 1:
            numbers = ops.reshape(ops.cast(labels, "int32"), (-1, 1))
            labels = numbers * (count > 1) == ops.arange(count, dtype="int32")
        kept = pose * (activation * ops.cast(labels, activation.dtype))[..., None]
        return self._narrow(ops.reshape(kept, (-1, width)))[0]

    def compute_output_shape(
        self, inputs_shape: Any, labels_shape: Any = None
    ) -> tuple:
        (batch, count, dim), _ = capsules.check_capsules(self, inputs_shape, 0)
        if not isinstance(count, int):
            raise ValueError(
                "SelectCapsule expects a known number of capsules. "
                f"Received: input_shape={inputs_shape}"
            )
        forms = (batch,), (batch, 1), (batch, count)
        if labels_shape is not None and not any(
            checks.shapes_agree(labels_shape, form) for form in forms
        ):
            raise ValueError(
                f"SelectCapsule expects labels of shape [batch] or [batch, {count}]. "
                f"Received: labels.shape={labels_shape}"
            )
        return batch, count * dim
