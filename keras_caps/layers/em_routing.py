from typing import Any

import keras

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.scaled_routing import (
    GaussianRouting,
    IterativeRouting,
    log_odds,
)
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import Children
from keras_caps.ops.routings.em import ExpectationMaximisation


@saveable
class EMRouting(GaussianRouting):
    """A parent is a Gaussian, active when many votes cluster tightly around it.

    The pose is the Gaussian's mean. With `S` the activation routed to a parent, its
    own is `sigmoid(lambda * (beta_a - S * sum(beta_u + log sigma) / D))`.

    The paper's constants are `as_published=True`, `normalize_cost=False`,
    `transform="matrix"` and `inverse_temperature=0.01 * (1 - 0.95**iterations)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        iterations: The number of M-steps.
        inverse_temperature: Lambda in the last M-step.
        normalize_cost: Use `D = dim * (1 + mean S)` rather than 1, so that one lambda
            suits layers of every size.
        variance_floor: Added to every variance. By default 0.1, and as published
            0.0005.
        transform: See `Routing`.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        beta_initializer: For `beta_u` and `beta_a`.
        beta_regularizer: For `beta_u` and `beta_a`.
        beta_constraint: For `beta_u` and `beta_a`.
        **kwargs: See `Routing`, which also gives the shapes.

    Example:

    >>> pose, activation = keras_caps.EMRouting(25, 15)(np.ones((2, 32, 15)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 25, 15), (2, 25))

    Reference:
        Hinton, Sabour and Frosst, 2018: Matrix capsules with EM routing.
    """

    _arguments = (
        *IterativeRouting._arguments,
        "inverse_temperature",
        "normalize_cost",
        "variance_floor",
    )
    # The votes' variance then starts near its floor, where couplings are soft.
    _vote_scale = 0.3

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 3,
        inverse_temperature: float = 1.0,
        normalize_cost: bool = True,
        variance_floor: float | None = None,
        transform: str | keras.layers.Layer = "residual",
        return_couplings: bool = False,
        beta_initializer: Any = "zeros",
        beta_regularizer: Any = None,
        beta_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs["transform"] = transform
        super().__init__(
            num_capsules,
            capsule_dim,
            iterations=iterations,
            return_couplings=return_couplings,
            **kwargs,
        )
        self.inverse_temperature = inverse_temperature
        self.normalize_cost = normalize_cost
        self.variance_floor = variance_floor
        self._algorithm()  # checks the arguments
        self._set_weight_options(
            "beta", beta_initializer, beta_regularizer, beta_constraint
        )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.beta_u = self._add_weight_of("beta", "beta_u", (self.num_capsules,))
        self.beta_a = self._add_weight_of("beta", "beta_a", (self.num_capsules,))

    def _algorithm(self) -> ExpectationMaximisation:
        usual_floor = 5e-4 if self.as_published else 0.1
        return ExpectationMaximisation(
            self.iterations,
            self.inverse_temperature,
            self.normalize_cost,
            usual_floor if self.variance_floor is None else self.variance_floor,
        )

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        betas = self.beta_u, self.beta_a
        return self.run(self._algorithm(), children, *betas, training=training)

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        return log_odds(measure)
