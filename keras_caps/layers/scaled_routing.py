"""What the library's routings share: children of a standard size, and the activation.

By default a routing scales its children (see `scaling`), runs its paper's algorithm,
and turns the algorithm's measure of agreement into a logit that starts near 0.
"""

import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules, scaling
from keras_caps.layers.base import normal
from keras_caps.layers.linear_transform import LinearTransform
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.published import Publishable
from keras_caps.layers.routing import Routing
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import checks
from keras_caps.ops.geometry import Geometry, Grid
from keras_caps.ops.select import Options
from keras_caps.ops.vectors import inverse_root

# Adam moves a weight by about its learning rate a step. The calibration is multiplied
# by this, so that a few hundred steps can move a logit by more than 1.
CALIBRATION_SCALE = 4.0
# For the same reason, a linear transform starts this small, on poses that much larger.
STARTING_GAIN = 0.3


def log(x: Tensor) -> Tensor:
    """The logarithm, which stays finite at 0."""
    return ops.log(ops.relu(x) + 1e-12)


def log_odds(probability: Tensor) -> Tensor:
    return log(probability) - log(1 - probability)


class ScaledRouting(Publishable, Routing):
    """The base of the library's routings. Each supplies `_logit`."""

    _arguments = (*Routing._arguments, "return_couplings")
    # The root mean square of the votes' entries before training.
    _vote_scale = 1.0
    # Whether the logit has a learned term of the parent's pose. A routing needs one if
    # its own measure says too little about the votes to train them.
    _reads_pose = False
    # Whether the algorithm reads a vote only as its product with the activation.
    _weighs_votes = False

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        return_couplings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.return_couplings = checks.one_of(
            "return_couplings", return_couplings, (True, False)
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "route" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides `route`, which a built-in routing never "
                "calls. Subclass `keras_caps.Routing` instead."
            )

    def _child_weight(self, sizes: Sizes) -> Tensor | float:
        """The activation that the algorithm is given for a typical child."""
        return 1.0

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        """The logits `[rows, parents]`, from the second result of `make_parents`."""
        raise NotImplementedError

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        """`vote_gain` for `as_published=True`, where nothing else sets the scale."""
        return 1.0

    def vote_gain(self, children: float | None, child_dim: int) -> float:
        if self.as_published:
            return self._published_gain(children, child_dim)
        return STARTING_GAIN if self._starts_small else 1.0

    @property
    def _starts_small(self) -> bool:
        return isinstance(self.transform_layer, LinearTransform | MatrixTransform)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self.as_published:
            return
        # Its rows are each parent's gain, its bias, and its weight for the children's
        # size, which the scaling would otherwise hide from the network.
        self.calibration = self.add_weight(
            name="calibration",
            shape=(3, self.num_capsules),
            initializer="zeros",
            autocast=False,
        )
        if self._reads_pose:
            self.readout = self.add_weight(
                name="readout",
                shape=(self.num_capsules, self.capsule_dim),
                initializer=normal(1 / self.capsule_dim),
                autocast=False,
            )

    def _become_published(self) -> None:
        super()._become_published()
        del self.calibration
        if self._reads_pose:
            del self.readout

    def _route_rows(
        self,
        geometry: Geometry,
        pose: Tensor,
        activation: Tensor,
        leading: tuple,
        training: bool | None,
    ) -> Tensors:
        if self.as_published:
            return super()._route_rows(geometry, pose, activation, leading, training)
        pose, activation, sizes = self._scaled(geometry, pose, activation)
        pose, measure, *couplings = super()._route_rows(
            geometry, pose, activation * self._child_weight(sizes), leading, training
        )
        sizes = scaling.for_each_row(sizes, geometry, leading)
        logit = self._logit(measure, sizes, training)
        return pose, self._activation(pose, logit, sizes), *couplings

    def _scaled(
        self, geometry: Geometry, pose: Tensor, activation: Tensor
    ) -> tuple[Tensor, Tensor, Sizes]:
        options = Options(self.compute_path, jit_compile=self.jit_compile)
        pose, activation, factor, sizes = scaling.measure(
            pose, activation, geometry, self._shares_transform, options
        )
        makes_up = self._starts_small and not self.normalizes_transform
        factor = factor * (self._vote_scale / (STARTING_GAIN if makes_up else 1))

        has_coordinates = isinstance(geometry, Grid) and geometry.entries
        is_linear = self._takes_votes or self.transform in ("linear", "matrix")
        if self._weighs_votes and is_linear and not has_coordinates:
            # This gives the same weighted votes, without a pass over all the poses.
            return pose, activation * factor, sizes
        return pose * capsules.with_rank(factor, len(pose.shape)), activation, sizes

    def _activation(self, pose: Tensor, logit: Tensor, sizes: Sizes) -> Tensor:
        mean_square = ops.mean(ops.square(pose), axis=-1)
        if self._reads_pose:
            read = ops.sum(pose * self._wide(self.readout), axis=-1)
            logit = logit + read * inverse_root(mean_square)
        calibration = CALIBRATION_SCALE * self._wide(self.calibration)
        gain, bias, size_weight = ops.unstack(calibration, 3)
        logit = (1 + gain) * logit + bias + size_weight * sizes.log_size
        # A parent that received no vote has a zero pose, and is absent.
        return ops.sigmoid(logit) * self._wide(ops.not_equal(mean_square, 0))


class IterativeRouting(ScaledRouting):
    """A routing that refines its couplings over several iterations."""

    _arguments = (*ScaledRouting._arguments, "iterations")

    def __init__(
        self, num_capsules: int, capsule_dim: int, *, iterations: int, **kwargs: Any
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.iterations = checks.positive_int("iterations", iterations)


class SummingRouting(ScaledRouting):
    """A routing whose activation grows with the length of the sum of the votes."""

    # Before training, a longer sum would saturate the activation, and a longer single
    # vote would saturate the couplings.
    _longest_sum, _longest_vote = 0.7, 1.5
    _weighs_votes = True

    def _log_length(self, activation: Tensor) -> Tensor:
        """The logarithm of that length. This undoes CapsNet's squash."""
        return log_odds(activation) / 2

    def _usual_length(self, sizes: Sizes) -> Tensor:
        """The length of the sum before training, with even couplings."""
        few_children = self._longest_vote * sizes.reach / self.num_capsules
        return ops.minimum(few_children, self._longest_sum)

    def _child_weight(self, sizes: Sizes) -> Tensor:
        even_sum = sizes.reach * math.sqrt(self.capsule_dim) / self.num_capsules
        return self._usual_length(sizes) * scaling.reciprocal(even_sum)

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        return 2 * (self._log_length(measure) - log(self._usual_length(sizes)))


class GaussianRouting(IterativeRouting):
    """A routing that fits a Gaussian to each parent's votes."""

    _reads_pose = True

    def _child_weight(self, sizes: Sizes) -> Tensor:
        # However many children there are, a parent receives the weight of four.
        return 4 * self.num_capsules * scaling.reciprocal(sizes.count)
