from typing import Any

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.ops import checks
from keras_caps.ops.vectors import first_maximum


@saveable
class LabelAwareAttention(CapsuleLayer):
    """Picks the interest that best explains a target item, to train a recommender on.

    An interest is a pose times its activation, and its score is its product with the
    item's embedding. One with activation 0, or that repeats the first, is passed over.
    To serve, rank the items by their best score with any of
    `CapsulePose(weighted=True)`.

    Args:
        sharpness: Mix the interests by `softmax(sharpness * score)`. By default the
            best one is taken, as in ComiRec.

    Call arguments:
        inputs: Capsules `[batch, interests, dim]` and `[batch, interests]`.
        label: The target item's embedding, `[batch, dim]`.

    Output shape:
        `[batch, dim]`.

    Example:

    >>> interests = keras_caps.InterestRouting(4, 16)(np.ones((2, 20, 16)))
    >>> tuple(keras_caps.LabelAwareAttention()(interests, np.ones((2, 16))).shape)
    (2, 16)

    Reference:
        Li et al., 2019: Multi-interest network with dynamic routing for recommendation
        at Tmall.
    """

    _arguments = ("sharpness",)

    def __init__(self, *, sharpness: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if sharpness is not None:
            sharpness = checks.positive_number("sharpness", sharpness)
        self.sharpness = sharpness

    def build(self, inputs_shape: Any, label_shape: Any) -> None:
        self.compute_output_shape(inputs_shape, label_shape)

    def call(self, inputs: Any, label: Tensor, inputs_mask: Any = None) -> Tensor:
        self.compute_output_shape(*capsules.shapes_of([inputs, label]))
        pose, activation = capsules.read_capsules(inputs, inputs_mask, self._wide_dtype)
        interests = pose * ops.expand_dims(activation, -1)
        scores = ops.sum(interests * ops.expand_dims(self._wide(label), 1), axis=-1)
        absent = ops.full_like(scores, -1e30)
        # An adaptive routing's spare interests repeat its first, which counts once.
        differs = ops.any(ops.not_equal(interests, interests[:, :1]), axis=-1)
        is_first = ops.arange(ops.shape(scores)[1]) < 1
        counts = ops.logical_and(activation > 0, ops.logical_or(differs, is_first))
        scores = ops.where(counts, scores * (self.sharpness or 1), absent)
        if scores.shape[0] == 0:  # Keras takes no maximum of an empty tensor.
            shares = scores
        elif self.sharpness is None:
            # The product shows a label that is not finite, and gives it a gradient.
            shares = first_maximum(scores) + 0 * scores
        else:
            shares = ops.softmax(scores, axis=-1)
        return self._narrow(ops.sum(interests * ops.expand_dims(shares, -1), axis=1))

    def compute_output_shape(self, inputs_shape: Any, label_shape: Any) -> tuple:
        (batch, _, dim), _ = capsules.check_capsules(self, inputs_shape, 0)
        is_one = capsules.is_lone(label_shape)
        if not (is_one and checks.shapes_agree(label_shape, (batch, dim))):
            raise ValueError(
                f"LabelAwareAttention expects a label of shape [batch, {dim}], the "
                f"target item's embedding. Received: label.shape={label_shape}"
            )
        return batch, dim
