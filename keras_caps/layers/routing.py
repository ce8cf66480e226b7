"""What the routing layers share, and the base class for new ones."""

import math
import threading
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer
from keras_caps.layers.grid_masks import PaddedGrid
from keras_caps.layers.linear_transform import LinearTransform
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.residual_transform import ResidualTransform
from keras_caps.layers.transform import Transform
from keras_caps.ops import Algorithm, Children, checks, select
from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.axes import from_rows
from keras_caps.ops.geometry import Geometry, Grid, Window

_TRANSFORMS = {
    "residual": ResidualTransform,
    "linear": LinearTransform,
    "matrix": MatrixTransform,
}
# `run` notes its path here, since several threads may be in one layer at once.
_this_call = threading.local()


class Routing(CapsuleLayer):
    """The base of the routing layers. To add one, override `make_parents`, or `route`.

    Every routing layer takes the arguments below.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        as_published: By default the library's routings scale each
            example's children to a standard size, and learn a gain and a bias for
            each parent's activation, so that they train at any depth. `True` gives
            the layer as its paper has it, with neither. Your own routing always is.
        transform: How votes are made: `"residual"`, `"linear"`, `"matrix"`, or a layer
            that takes `(pose, activation)` and returns `(votes, activation)` or the
            votes alone. None is built if the input already holds votes.
        share_transform: All children use one transform for each parent, and their
            number may vary.
        kernel_initializer: For the transform's matrices. The default suits the routing.
        kernel_regularizer: For the transform's matrices.
        kernel_constraint: For the transform's matrices.
        bias_initializer: For a residual transform's biases. The default suits the
            routing.
        bias_regularizer: For a residual transform's biases.
        bias_constraint: For a residual transform's biases.
        compute_path: `"kernel"` is the fused CPU kernel, `"portable"` the tuned
            framework ops, and `"reference"` the paper's formulas. `"auto"` takes the
            variable `KERAS_CAPS_PATH`, or else the fastest. See `path_taken`.
        jit_compile: Whether `run` compiles the portable path, even in a model that is
            not compiled. `True` also chooses that path. `"auto"` compiles it inside a
            TensorFlow graph, where that wins.
        recompute: `run` stores only its inputs for the backward pass, and routes
            again there. It trades time for memory. A `keras.RematScope` that is
            `"full"`, or that lists the layer, sets it too.

    Attributes:
        normalizes_transform: A subclass sets it to have each linear or matrix
            transform divided by its Frobenius norm.
        starts_smooth: A subclass sets it to have such transforms start the same at
            every offset of a convolution's window, if it is as published.
        grid_positions: How many children share each transform, in a `ClassCapsule`.
        conv_window: The geometry of the convolution that it is in, if it is in one.

    Input shape:
        Capsules `[batch, children, child_dim]` and `[batch, children]`; or a lone
        pose; or votes `[batch, parents, children, dim]` and `[batch, children]`.

    Output shape:
        Capsules `[batch, parents, dim]` and `[batch, parents]`.

    Example:

    >>> class MeanRouting(keras_caps.Routing):
    ...     def route(self, votes, activation):
    ...         pose = keras.ops.mean(votes * activation[:, None, :, None], axis=2)
    ...         return pose, keras.ops.sigmoid(pose[..., 0])
    >>> tuple(MeanRouting(10, 16)(np.ones((2, 32, 8)))[0].shape)
    (2, 10, 16)
    """

    _arguments: tuple[str, ...] = (
        "num_capsules",
        "capsule_dim",
        "transform",
        "share_transform",
        "jit_compile",
        "recompute",
    )
    normalizes_transform = starts_smooth = False
    # Whether, in the paper's convolution, a child's couplings sum to one over all the
    # windows that hold it. Otherwise they sum to one within each window.
    _spans_windows = True

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        transform: str | keras.layers.Layer = "linear",
        share_transform: bool = False,
        kernel_initializer: Any = None,
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_initializer: Any = None,
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        jit_compile: bool | str = "auto",
        recompute: bool = False,
        compute_path: str = "auto",
        as_published: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # A user's own formulas run as they are written. `ScaledRouting` has the choice.
        self.as_published = checks.one_of("as_published", as_published, (True,))
        self.num_capsules = checks.positive_int("num_capsules", num_capsules)
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.share_transform = checks.one_of(
            "share_transform", share_transform, (True, False)
        )
        self.jit_compile = checks.one_of(
            "jit_compile", jit_compile, (True, False, "auto")
        )
        self.recompute = checks.one_of("recompute", recompute, (True, False))
        self.compute_path = checks.one_of("compute_path", compute_path, select.PATHS)
        if scope := self._remat_mode:
            self.recompute |= scope.mode == "full" or self.name in scope.layer_names
        self.return_couplings = False
        self.grid_positions = 1
        self._voted_parents = self.num_capsules  # 1 where a vote serves all parents
        # The number of children, if the routing has weights of its own for each.
        self._own_children: int | None = None
        self.conv_window: Window | None = None
        self._path_taken: str | None = None
        # A plot sets this function to receive the couplings and the children's
        # activations, so that the model itself need not return them.
        self._observer: Callable[[Tensor, Tensor], None] | None = None
        self._set_weight_options(
            "kernel", kernel_initializer, kernel_regularizer, kernel_constraint
        )
        self._set_weight_options(
            "bias", bias_initializer, bias_regularizer, bias_constraint
        )
        self.transform = self._checked_transform(transform)

    def _checked_transform(self, transform: Any) -> str | keras.layers.Layer:
        if not isinstance(transform, keras.layers.Layer):
            if not isinstance(transform, str) or transform not in _TRANSFORMS:
                raise ValueError(
                    f"Expected `transform` to be a layer or one of {tuple(_TRANSFORMS)}"
                    f". Received: transform={transform!r}"
                )
            return transform
        options = self._weight_options("kernel", "bias")
        del options["bias_initializer"]
        unused = [name for name, value in options.items() if value is not None]
        if self.share_transform:
            unused.append("share_transform")
        if unused:
            raise ValueError(
                "Expected a `transform` that is a layer to carry its own options. "
                f"Received: {', '.join(unused)} beside transform={transform.name}"
            )
        return transform

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        """Routes. Compute from `children` here, or hand them to `run`.

        Returns:
            The pose `[batch, parents, dim]`, the activation `[batch, parents]` and, if
            the attribute `return_couplings` is set, `[batch, parents, children]`.
        """
        return self.route(children.votes, children.activation)

    def route(self, votes: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """The simple case of `make_parents`, which needs only the votes.

        Args:
            votes: `[batch, parents, children, dim]`, not weighted by the activation.
            activation: `[batch, children]`. It is 0 for a masked child.

        Returns:
            The pose `[batch, parents, dim]` and the activation `[batch, parents]`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no `route` method. Call the layer instead, or "
            "in a subclass of `Routing` override it."
        )

    def run(
        self,
        algorithm: Algorithm,
        children: Children,
        *tensors: Tensor,
        training: bool | None = None,
    ) -> Tensors:
        """Runs `algorithm` on the best path that it has, as the layer's options allow.

        `tensors` are for the algorithm, and get their gradients.
        """
        options = select.Options(
            self.compute_path,
            couplings=self.return_couplings or self._observer is not None,
            jit_compile=self.jit_compile,
            recompute=self.recompute,
            training=bool(training),
        )
        results, _this_call.path = select.run(
            algorithm, options, children, *map(self._wide, tensors)
        )
        return results

    def vote_gain(self, children: float | None, child_dim: int) -> float:
        """The ratio of a vote's entries to a pose's at the start of training."""
        return 1.0

    def _shared_bias(self) -> float:
        """The scale of a starting bias that all of a parent's residual votes share."""
        return 0.0

    @property
    def transform_layer(self) -> keras.layers.Layer | None:
        """The layer that makes the votes. None before `build`, or if given votes."""
        if isinstance(self.transform, str):
            return getattr(self, "own_transform", None)
        return self.transform

    @property
    def path_taken(self) -> str | None:
        """`"kernel"`, `"portable"` or `"reference"` in the last call, or None."""
        return self._path_taken

    def _check_input(self, input_shape: Any) -> tuple[capsules.Shape, bool]:
        """The shape `[batch, children, dim]`, and whether the input holds votes."""
        pose, activation = capsules.capsule_shapes(self, input_shape)
        if not capsules.holds_votes(pose, activation):
            return capsules.check_capsules(self, input_shape, 0)[0], False
        self._check_votes(pose, activation)
        return (pose[0], *pose[2:]), True

    def _check_votes(self, votes: capsules.Shape, activation: capsules.Shape) -> None:
        batch, children = activation
        expected = batch, self._voted_parents, children, self.capsule_dim
        if not checks.shapes_agree(votes, expected):
            raise ValueError(
                f"{type(self).__name__} expects votes of shape [batch, parents, "
                f"children, dim] = {expected}. Received: votes.shape={tuple(votes)}"
            )

    def build(self, input_shape: Any) -> None:
        (batch, children, child_dim), self._takes_votes = self._check_input(input_shape)
        if self._takes_votes:
            if not isinstance(self.transform, str):
                raise ValueError(
                    f"{type(self).__name__} has a transform layer, and so expects "
                    f"capsules. Received: votes, input_shape={input_shape}"
                )
            return
        if isinstance(self.transform, str):
            groups = ("kernel", "bias") if self.transform == "residual" else ("kernel",)
            self.own_transform = _TRANSFORMS[self.transform](
                self._voted_parents,
                self.capsule_dim,
                shared=self.share_transform,
                dtype=self.dtype_policy,
                trainable=self.trainable,
                name=f"{self.transform}_transform",
                **self._weight_options(*groups),
            )
        transform = self.transform_layer
        shapes = (batch, children, child_dim), (batch, children)
        if isinstance(transform, Transform) and not transform.built:
            transform._gain = self.vote_gain(
                children and children * self.grid_positions, child_dim
            )
            if self.conv_window and self.starts_smooth and self.as_published:
                transform._repeats = math.prod(self.conv_window.kernel_size)
            transform._shared_bias = self._shared_bias()
            transform.build(shapes)
        assert transform is not None
        made = transform.compute_output_spec if transform.built else transform
        spec = made(tuple(keras.KerasTensor(s, self.compute_dtype) for s in shapes))
        self._check_votes(keras.tree.flatten(spec)[0].shape, shapes[1])

    def _weight_rows(self, input_shape: Any) -> int:
        """For a routing's own weight with a row a child: 1 if the children share it."""
        (_, children, _), _ = self._check_input(input_shape)
        self._own_children = None if self._shares_transform else children
        return self._own_children or 1

    @property
    def _shares_transform(self) -> bool:
        return self.share_transform or getattr(self.transform_layer, "shared", False)

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        shape, given_votes = self._check_input(capsules.shapes_of(inputs))
        capsules.check_unchanged(self, "children", (self._own_children,), shape[1:2])
        if given_votes != self._takes_votes:
            raise ValueError(
                f"{type(self).__name__} was built for, and so expects, "
                f"{'votes' if self._takes_votes else 'capsules'}. "
                f"Received: input_shape={capsules.shapes_of(inputs)}"
            )
        return self.call_over(Geometry(), inputs, mask, training)

    def call_over(
        self, geometry: Geometry, inputs: Any, mask: Any, training: bool | None
    ) -> Tensors:
        """What the layers that wrap a routing call, with capsules they have checked."""
        pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
        batch, *grid, _ = ops.shape(activation)
        leading = batch, *geometry.output_grid(grid)
        _this_call.path = "reference"
        results = self._route_rows(geometry, pose, activation, leading, training)
        self._path_taken = path = _this_call.path
        if select.wanted(self.compute_path) == "kernel" != path:
            raise select.refuse("kernel", f"{type(self).__name__} has no kernel")
        if len(results) < 2 + self.return_couplings:
            raise ValueError(
                f"Expected {type(self).__name__} to give couplings, since "
                f"`return_couplings` is set. Received: {len(results)} results"
            )
        results = tuple(from_rows(x, leading) for x in results)
        if self._observer is not None and results[2:]:
            _, given = geometry.capsules(pose, activation)
            self._observer(results[2], from_rows(given, leading))
        return self._as_capsules(*results[: 2 + self.return_couplings])

    def _route_rows(
        self,
        geometry: Geometry,
        pose: Tensor,
        activation: Tensor,
        leading: tuple,
        training: bool | None,
    ) -> Tensors:
        """The parents, with one row for each example or each window of an example."""
        children = self._children(geometry, pose, activation, leading)
        return tuple(self.make_parents(children, training))

    def _children(
        self, geometry: Geometry, pose: Tensor, activation: Tensor, leading: tuple
    ) -> Children:
        transform = self.transform_layer
        if transform is None:
            return Children(Wiring(None, geometry), pose, activation)
        # The fast paths add the same coordinates to every example, so they are handed
        # the finished votes of a padded grid.
        is_padded = isinstance(geometry, PaddedGrid)
        if isinstance(transform, Transform) and type(transform).call is Transform.call:
            if transform.activity_regularizer is not None:
                geometry.votes(self._call_transform, pose, activation)  # for its loss
            types, child_dim = pose.shape[-2:]
            weights = transform._weights_for(geometry.transforms(types), child_dim)
            normalize = self.normalizes_transform and transform._maths.is_linear
            wiring = Wiring(transform._maths(normalize), geometry, len(weights))
            children = Children(wiring, pose, activation, *map(self._wide, weights))
            if not is_padded:
                return children
            made = children.votes, children.activation
        else:
            made = geometry.votes(self._call_transform, pose, activation)
        wiring = Wiring(None, Grid(()) if is_padded else geometry)
        return Children(wiring, *(from_rows(x, leading) for x in made), pose)

    def _call_transform(self, pose: Tensor, activation: Tensor) -> Tensors:
        assert self.transform_layer is not None
        votes = self.transform_layer((pose, activation))
        if isinstance(votes, tuple | list):
            votes, activation = votes
        return self._wide(votes), self._wide(activation)

    def get_config(self) -> dict[str, Any]:
        # Omit the default `compute_path`, which a subclass may not accept.
        forced = (
            {} if self.compute_path == "auto" else {"compute_path": self.compute_path}
        )
        return super().get_config() | forced

    def compute_output_shape(self, input_shape: Any) -> tuple:
        (batch, children, _), _ = self._check_input(input_shape)
        parents = batch, self.num_capsules
        couplings = [(*parents, children)] if self.return_couplings else []
        return ((*parents, self.capsule_dim), parents, *couplings)
