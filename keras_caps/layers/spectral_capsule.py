from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import annealing, scaling
from keras_caps.layers.base import saveable
from keras_caps.layers.residual_transform import ResidualTransform
from keras_caps.layers.scaled_routing import ScaledRouting
from keras_caps.layers.scaling import Sizes, reciprocal
from keras_caps.ops import Children, checks, terms
from keras_caps.ops.geometry import Geometry
from keras_caps.ops.routings.spectral import SOLVERS, MeasuringSpectral, Spectral
from keras_caps.ops.rowwise import rowwise
from keras_caps.ops.select import Options

_THRESHOLD = 0.25
# The part of a residual transform's votes that its starting bias makes up.
_BIAS_SHARE = 0.4


@saveable
class SpectralCapsule(ScaledRouting):
    """A parent is active when its votes lie along one line, which is its pose.

    With `Y` the matrix of a parent's votes, each weighted by its child's activation,
    the pose is the top right singular vector of `Y`, and the activation is
    `sigmoid(eta * (s1^2 / sum(s^2) - b))`. Each parent learns its own `b`. Unless the
    layer is as published, `b` is moved by the ratio that chance would give.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        solver: `"auto"` finds only the top singular vector. `"svd"` gives the same
            by the backend's full decomposition, several times slower.
        eta: The sharpness of the activation: a number or a Keras schedule. By
            default it rises linearly from 5 to 10 over 2,000 training steps, and as
            published from 10 to 20.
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

    _arguments = (*ScaledRouting._arguments, "solver", "eta")
    # Small votes let the transform's biases, which keep the pose stable, learn quickly.
    _vote_scale = 0.15
    _weighs_votes = True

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
        super().__init__(
            num_capsules,
            capsule_dim,
            transform=transform,
            return_couplings=return_couplings,
            **kwargs,
        )
        self.solver = checks.one_of("solver", solver, SOLVERS)
        self.eta = None if eta is None else annealing.check_annealed("eta", eta)
        self._set_weight_options(
            "threshold",
            threshold_initializer or keras.initializers.Constant(_THRESHOLD),
            threshold_regularizer,
            threshold_constraint,
        )

    def _shared_bias(self) -> float:
        # The top direction of unrelated votes is all but tied with the next, and the
        # smallest change turns it. A part that all votes share keeps it stable.
        return 0.0 if self.as_published else self._vote_scale

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.threshold = self._add_weight_of(
            "threshold", "threshold", (self.num_capsules,)
        )
        self.step = annealing.add_step_counter(self)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Spectral(self.solver)
        pose, ratio, *couplings = self.run(algorithm, children, training=training)
        if not self.as_published:
            return pose, ratio, *couplings
        return pose, ops.sigmoid(self._sharpened(ratio, training)), *couplings

    def _route_scaled(
        self,
        geometry: Geometry,
        pose: Tensor,
        activation: Tensor,
        leading: tuple,
        training: bool | None,
        options: Options,
    ) -> tuple[Tensors, Sizes]:
        if not self._takes_votes:
            return super()._route_scaled(
                geometry, pose, activation, leading, training, options
            )
        # The scale of the votes changes neither a pose nor a ratio. So they are
        # measured as they are routed, which saves two passes over the largest tensor.
        children = self._children(geometry, pose, activation, leading)
        algorithm = MeasuringSpectral(self.solver)
        pose, measures, *couplings = self.run(algorithm, children, training=training)
        shape = *leading, self.num_capsules, 3
        ratio, *squares = ops.unstack(ops.reshape(measures, shape), 3, axis=-1)
        weights = [
            ops.sum(x, 1, keepdims=True) for x in (activation, ops.square(activation))
        ]

        def sizes(total: Tensor, squared: Tensor, *squares: Tensor) -> Tensors:
            entries = self.num_capsules * self.capsule_dim
            sums = total, squared, *(terms.total(x) / entries for x in squares)
            return scaling.measure(sums, geometry, activation.shape[-1], False)[-1]

        measured = Sizes(*rowwise(sizes, (*weights, *squares), options))
        return (pose, ratio, *couplings), measured

    def _sharpened(self, ratio: Tensor, training: bool | None) -> Tensor:
        start = 10.0 if self.as_published else 5.0
        rising = keras.optimizers.schedules.PolynomialDecay(start, 2000, 2 * start)
        eta = annealing.advance(self, self.eta or rising, training)
        return (ratio - self._wide(self.threshold)) * eta

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        # Unrelated votes have about this ratio, by the Marchenko-Pastur law.
        edge = terms.inverse_root(sizes.count) + self.capsule_dim**-0.5
        usual = terms.minimum(0.6 * (edge * edge), 1.0)
        # Children that are alike and share a transform have this part in common.
        inverse = reciprocal(sizes.count)
        alike = (sizes.reach * sizes.reach - sizes.count) * (inverse * inverse)
        usual = usual + (1 - usual) * terms.minimum(alike, 1.0)
        if isinstance(self.transform_layer, ResidualTransform):
            usual = usual + (1 - usual) * _BIAS_SHARE
        return self._sharpened(measure - usual + _THRESHOLD, training)
