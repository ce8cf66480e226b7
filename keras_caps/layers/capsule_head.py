import math
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.layers.primary_capsule import PrimaryCapsule
from keras_caps.layers.registry import ROUTINGS
from keras_caps.layers.scaled_routing import log_odds
from keras_caps.ops import checks

# The number of children that are made from a feature vector.
_PRIMARY_CAPSULES = 16


@saveable
class CapsuleHead(CapsuleLayer):
    """Turns features into class scores, in place of pooling and a `Dense` layer.

    Each token, or each position of a feature map, is a child capsule. They all share
    one transform, so their number may vary. A feature vector is first made into 16
    capsules by `PrimaryCapsule`. The classes are the parents.

    Args:
        classes: The number of classes.
        routing: A key of `keras_caps.layers.ROUTINGS`.
        capsule_dim: The size of a class's pose.
        activation: Applied to the logits. `"sigmoid"` gives each class a score of its
            own, `"softmax"` gives scores that sum to 1, and None gives the logits.

    Call arguments:
        inputs: `[batch, features]`, tokens `[batch, steps, features]`, or a feature
            map `[batch, *grid, features]` with its channels last.
        mask: False for padding, `[batch, steps]` or `[batch, *grid]`. Keras passes it
            on from `Embedding(mask_zero=True)`. After a pretrained encoder, pass the
            encoder's padding mask yourself.

    Output shape:
        `[batch, classes]`.

    Example:

    >>> tokens, mask = np.ones((2, 7, 32)), np.ones((2, 7), bool)
    >>> tuple(keras_caps.CapsuleHead(5)(tokens, mask=mask).shape)
    (2, 5)
    """

    _arguments = ("classes", "routing", "capsule_dim")

    def __init__(
        self,
        classes: int,
        *,
        routing: str = "spectral",
        capsule_dim: int = 8,
        activation: Any = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.classes = checks.positive_int("classes", classes)
        self.routing = checks.one_of("routing", routing, tuple(ROUTINGS))
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.activation = keras.activations.get(activation)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        self._rank, self._features = len(input_shape), input_shape[-1]
        options = {"dtype": self.dtype_policy, "trainable": self.trainable}
        shape = None, None, self._features
        if self._rank == 2:
            self.primary = PrimaryCapsule(
                _PRIMARY_CAPSULES, self.capsule_dim, name="primary", **options
            )
            self.primary.build(input_shape)
            shape = self.primary.compute_output_shape(input_shape)[0]
        self.routing_layer = ROUTINGS[self.routing](
            self.classes,
            self.capsule_dim,
            share_transform=self._rank > 2,
            name="routing",
            **options,
        )
        self.routing_layer.build(shape)

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        self.compute_output_shape(shape := capsules.shapes_of(inputs))
        capsules.check_unchanged(
            self,
            "axes, features",
            (self._rank, self._features),
            (len(shape), shape[-1]),
        )
        if self._rank == 2:
            children = self.primary(inputs)
        else:
            pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
            batch, *grid = ops.shape(activation)
            children = (
                ops.reshape(pose, (batch, math.prod(grid), self._features)),
                ops.reshape(activation, (batch, math.prod(grid))),
            )
        _, presence = self.routing_layer(children, training=training)
        return self._narrow(self.activation(log_odds(presence)))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        is_features = capsules.is_lone(input_shape) and len(input_shape) > 1
        if not (is_features and isinstance(input_shape[-1], int)):
            raise ValueError(
                "CapsuleHead expects one tensor of shape [batch, ..., features], with "
                "a known number of features. For capsules, use a routing layer and "
                f"`CapsuleActivation`. Received: input_shape={input_shape}"
            )
        return input_shape[0], self.classes

    def get_config(self) -> dict[str, Any]:
        activation = keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}
