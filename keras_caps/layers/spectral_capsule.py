from typing import Any

import keras

from keras_caps.backend import Tensors
from keras_caps.layers import annealing
from keras_caps.layers.base import saveable
from keras_caps.layers.routing import Routing
from keras_caps.ops import Children, checks
from keras_caps.ops.routings.spectral import SOLVERS, Spectral


@saveable
class SpectralCapsule(Routing):
    """A parent is active when its votes lie along one line, which is its pose.

    With `Y` the matrix of a parent's votes, each weighted by its child's activation,
    the pose is the top right singular vector of `Y`, and the activation is
    `sigmoid(eta * (s1^2 / sum(s^2) - b))`. Each parent learns its own `b`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        solver: `"auto"` finds only the top singular vector. `"svd"` gives the same
            by the backend's full decomposition, several times slower.
        eta: The sharpness of the activation: a number or a Keras schedule. By
            default it rises linearly from 10 to 20 over 2,000 training steps.
        transform: See `Routing`.
        return_couplings: Return each child's share of each parent's `s1^2` too,
            `[batch, parents, children]`. Parents do not compete, so these sum to 1
            over a parent's children, not over a child's parents.
        threshold_initializer: For `b`. By default, 0.25.
        threshold_regularizer: For `b`.
        threshold_constraint: For `b`.
        **kwargs: See `Routing`, which also gives the shapes.

    Example:

    >>> pose, activation = keras_caps.SpectralCapsule(25, 15)(np.ones((2, 32, 15)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 25, 15), (2, 25))

    Reference:
        Bahadori, 2018: Spectral capsule networks.
    """

    _arguments = (*Routing._arguments, "solver", "eta")

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        solver: str = "auto",
        eta: annealing.Annealed | None = None,
        transform: str | keras.layers.Layer = "residual",
        return_couplings: bool = False,
        threshold_initializer: Any = None,
        threshold_regularizer: Any = None,
        threshold_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, transform=transform, **kwargs)
        self.solver = checks.one_of("solver", solver, SOLVERS)
        self.return_couplings = checks.one_of(
            "return_couplings", return_couplings, (True, False)
        )
        if eta is None:
            eta = keras.optimizers.schedules.PolynomialDecay(10.0, 2000, 20.0)
        self.eta = annealing.check_annealed("eta", eta)
        self._set_weight_options(
            "threshold",
            threshold_initializer or keras.initializers.Constant(0.25),
            threshold_regularizer,
            threshold_constraint,
        )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.threshold = self._add_weight_of(
            "threshold", "threshold", (self.num_capsules,)
        )
        self.step = annealing.add_step_counter(self)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Spectral(self.solver)
        pose, ratio, *couplings = self.run(algorithm, children, training=training)
        eta = annealing.advance(self, self.eta, training)
        activation = keras.ops.sigmoid(eta * (ratio - self._wide(self.threshold)))
        return pose, activation, *couplings

    def get_config(self) -> dict[str, Any]:
        # Only if it is set, since a subclass's own `__init__` may not take it.
        wanted = {"return_couplings": True} if self.return_couplings else {}
        return super().get_config() | wanted
