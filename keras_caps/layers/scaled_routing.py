"""What the library's routings share: children of a standard size, and the activation.

By default a routing scales its children (see `scaling`), runs its paper's algorithm,
and turns the algorithm's measure of agreement into a logit that starts near 0. The
formulas for both are written with `ops.terms`, and not with `keras.ops`.
"""

import math
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import scaling
from keras_caps.layers.base import normal
from keras_caps.layers.linear_transform import LinearTransform
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.published import Publishable
from keras_caps.layers.routing import Routing
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import checks, terms
from keras_caps.ops.geometry import Geometry, Grid
from keras_caps.ops.moments import Rescaling, rescale
from keras_caps.ops.rowwise import rowwise
from keras_caps.ops.select import Options

# Adam moves a weight by about its learning rate a step. The calibration is multiplied
# by this, so that a few hundred steps can move a logit by more than 1.
CALIBRATION_SCALE = 4.0
# For the same reason, a linear transform starts this small, on poses that much larger.
STARTING_GAIN = 0.3


def log(x: Tensor) -> Tensor:
    """The logarithm, which stays finite at 0."""
    return terms.log(terms.relu(x) + 1e-12)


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
        options = Options(self.compute_path, jit_compile=self.jit_compile)
        (pose, measure, *couplings), sizes = self._route_scaled(
            geometry, pose, activation, leading, training, options
        )

        def activate(pose: Tensor, measure: Tensor, *measured: Tensor) -> Tensors:
            sizes = Sizes(*measured)
            logit = self._logit(measure, sizes, training)
            return (self._activation(pose, logit, sizes),)

        rows = pose, measure, *scaling.for_each_row(sizes, geometry, leading)
        return pose, *rowwise(activate, rows, options), *couplings

    def _route_scaled(
        self,
        geometry: Geometry,
        pose: Tensor,
        activation: Tensor,
        leading: tuple,
        training: bool | None,
        options: Options,
    ) -> tuple[Tensors, Sizes]:
        """The algorithm's results for children of a standard size, and their sizes."""
        rescaling = self._rescaling(geometry, activation.shape[-1])
        pose, activation, *sizes = rescale(rescaling, pose, activation, options)
        results = super()._route_rows(geometry, pose, activation, leading, training)
        return results, Sizes(*sizes)

    def _rescaling(self, geometry: Geometry, types: int) -> Rescaling:
        shares = self._shares_transform
        makes_up = self._starts_small and not self.normalizes_transform
        scale = self._vote_scale / (STARTING_GAIN if makes_up else 1)

        def factors(*sums: Tensor) -> Tensors:
            factor, pose_factor, sizes = scaling.measure(sums, geometry, types, shares)
            return factor * self._child_weight(sizes), pose_factor * scale, *sizes

        has_coordinates = isinstance(geometry, Grid) and geometry.entries
        is_linear = self._takes_votes or self.transform in ("linear", "matrix")
        # Scaling the activations then gives the same weighted votes, at less cost.
        spares_poses = self._weighs_votes and is_linear and not has_coordinates
        sums = scaling.sums_needed(geometry, shares, self._takes_votes)
        return Rescaling(sums, factors, scales_vectors=not spares_poses)

    def _activation(self, pose: Tensor, logit: Tensor, sizes: Sizes) -> Tensor:
        mean_square = terms.dot(pose, pose) / self.capsule_dim
        if self._reads_pose:
            read = terms.dot(pose, self._wide(self.readout))
            logit = logit + read * terms.inverse_root(mean_square)
        gain, bias, size_weight = terms.unstack(self._wide(self.calibration), logit)
        calibration = logit * gain + sizes.log_size * size_weight + bias
        logit = logit + CALIBRATION_SCALE * calibration
        # A parent that received no vote has a zero pose, and is absent.
        return terms.sigmoid(logit) * (1 - terms.is_not_positive(mean_square))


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
        return terms.minimum(few_children, self._longest_sum)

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
