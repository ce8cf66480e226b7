import weakref
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import annealing, capsules
from keras_caps.layers.base import CapsuleLayer, saveable

# Keras rebuilds a saved model's layers and then, separately, its loss. This is how
# the loss finds its layer again.
restored: weakref.WeakValueDictionary[str, "SpreadMargin"] = (
    weakref.WeakValueDictionary()
)


@saveable
class SpreadMargin(CapsuleLayer):
    """Anneals the margin of `keras_caps.losses.SpreadLoss`.

    A Keras loss holds no state, so this layer counts the steps. Put it last in the
    model, and pass it to the loss too. It returns its input unchanged.

    Args:
        margin: A number or a Keras schedule. By default it rises linearly from 0.2 to
            0.9, as in the paper, over 10,000 training steps.

    Example:

    >>> margin = keras_caps.SpreadMargin()
    >>> model = keras.Sequential([keras.Input((32, 8)), keras_caps.EMRouting(5, 8)])
    >>> model.add(keras_caps.CapsuleActivation())
    >>> model.add(margin)
    >>> model.compile("adam", keras_caps.losses.SpreadLoss(margin))
    """

    _arguments = ("margin",)

    def __init__(self, margin: annealing.Annealed | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if margin is None:
            margin = keras.optimizers.schedules.PolynomialDecay(0.2, 10_000, 0.9)
        self.margin = annealing.check_annealed("margin", margin)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        self.step = annealing.add_step_counter(self)

    def current_margin(self) -> Tensor:
        """The margin of the latest training step."""
        if not self.built:
            raise ValueError(
                "Expected the loss's `SpreadMargin` to be the model's last layer, "
                f"where it counts the steps. Received: {self.name!r}, in no model"
            )
        # The loss runs after the layer, which has then already counted the step.
        latest = ops.maximum(ops.convert_to_tensor(self.step) - 1, 0)
        return annealing.value_at(self.margin, latest, self._wide_dtype)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        self.compute_output_shape(capsules.shapes_of(inputs))
        annealing.advance(self, self.margin, training)
        return self._narrow(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return previous_mask

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SpreadMargin":
        layer = super().from_config(config)
        restored[layer.name] = layer
        return layer

    def compute_output_shape(self, input_shape: Any) -> Any:
        if not capsules.is_lone(input_shape):
            raise ValueError(
                "SpreadMargin expects one tensor of scores. Put `CapsuleActivation` "
                f"before it. Received: input_shape={input_shape}"
            )
        return input_shape
