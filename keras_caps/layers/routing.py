"""What the routing layers share, and the base class for new ones."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer
from keras_caps.layers.linear_transform import LinearTransform
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.residual_transform import ResidualTransform
from keras_caps.layers.transform import Transform
from keras_caps.ops import backend, checks
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.plan import Plan
from keras_caps.ops.transforms import VoteFunction
from keras_caps.ops.votes import Routed, Votes, batch_last
from keras_caps.ops.windows import Window

_TRANSFORMS = {
    "residual": ResidualTransform,
    "linear": LinearTransform,
    "matrix": MatrixTransform,
}


class Routing(CapsuleLayer):
    """The base of the routing layers. To add an algorithm, override `route`.

    Every routing layer takes the arguments below.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        transform: How votes are made: `"residual"`, `"linear"`, `"matrix"`, or a layer
            that takes `(pose, activation)` and returns `(votes, activation)` or the
            votes alone. None is built if the input already holds votes.
        share_transform: All children use one transform for each parent, and their
            number may vary.
        kernel_initializer: For the transform's matrices. The default suits the routing.
        kernel_regularizer: For the transform's matrices.
        kernel_constraint: For the transform's matrices.
        bias_initializer: For a residual transform's biases.
        bias_regularizer: For a residual transform's biases.
        bias_constraint: For a residual transform's biases.
        jit_compile: Whether a built-in routing compiles itself, even in a model that
            is not compiled. `"auto"` does so inside a TensorFlow graph, where it wins.
        recompute: A built-in routing stores only its inputs for the backward pass,
            and routes again there. It trades time for memory. A `keras.RematScope`
            that is `"full"`, or that lists the layer, sets it too.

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
    # Whether the algorithm needs only pooled votes, and unit-norm transforms.
    _pools = False
    _normalizes = False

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
        bias_initializer: Any = "zeros",
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        jit_compile: bool | str = "auto",
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_capsules = checks.positive_int("num_capsules", num_capsules)
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.share_transform = checks.one_of(
            "share_transform", share_transform, (True, False)
        )
        self.jit_compile = checks.one_of(
            "jit_compile", jit_compile, (True, False, "auto")
        )
        self.recompute = checks.one_of("recompute", recompute, (True, False))
        if scope := self._remat_mode:
            self.recompute |= scope.mode == "full" or self.name in scope.layer_names
        self.return_couplings = False
        # How often each transform votes: `ClassCapsule` uses it at every position.
        self._positions = 1
        # While set, it is shown the couplings, which the model need not return.
        self._observer: Callable[[Tensor], None] | None = None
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

    def route(self, votes: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """Makes parents from votes.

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

    def _algorithm(self) -> Callable[..., Routed] | None:
        """A built-in routing's pure and hashable algorithm."""
        return None

    def _settings(self, training: bool | None) -> Tensors:
        """The tensors that the algorithm takes after the votes."""
        return ()

    def _vote_gain(self, children: int | None, child_dim: int) -> float:
        """The ratio of a vote's entries to a pose's at the start of training."""
        return 1.0

    def _compiles_well(self) -> bool:
        return True

    def _follow(self, wrapper: CapsuleLayer) -> None:
        """Takes the dtype policy of the layer that wraps this one, and its freezing."""
        if not self.built:
            self.dtype_policy = wrapper.dtype_policy
        if not wrapper.trainable:
            self.trainable = False

    @property
    def transform_layer(self) -> keras.layers.Layer | None:
        """The layer that makes the votes. None before `build`, or if given votes."""
        if isinstance(self.transform, str):
            return getattr(self, "own_transform", None)
        return self.transform

    @property
    def path_taken(self) -> str | None:
        """`"kernel"`, `"portable"` or `"reference"` in the last call, or None."""
        return getattr(self, "_path_taken", None)

    def _check_input(self, input_shape: Any) -> tuple[capsules.Shape, bool]:
        """The shape `[batch, children, dim]`, and whether the input holds votes."""
        pose, activation = capsules.capsule_shapes(self, input_shape)
        if not capsules.holds_votes(pose, activation):
            return capsules.check_capsules(self, input_shape, 0)[0], False
        self._check_votes(pose, activation)
        return (pose[0], *pose[2:]), True

    def _check_votes(self, votes: capsules.Shape, activation: capsules.Shape) -> None:
        batch, children = activation
        expected = batch, self.num_capsules, children, self.capsule_dim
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
                self.num_capsules,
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
            transform._gain = self._vote_gain(
                children and children * self._positions, child_dim
            )
            transform.build(shapes)
        assert transform is not None
        made = transform.compute_output_spec if transform.built else transform
        spec = made(tuple(keras.KerasTensor(s, self.compute_dtype) for s in shapes))
        self._check_votes(keras.tree.flatten(spec)[0].shape, shapes[1])

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        _, given_votes = self._check_input(capsules.shapes_of(inputs))
        if given_votes != self._takes_votes:
            raise ValueError(
                f"{type(self).__name__} was built for, and so expects, "
                f"{'votes' if self._takes_votes else 'capsules'}. "
                f"Received: input_shape={capsules.shapes_of(inputs)}"
            )
        pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
        if given_votes:
            return self._narrow(*self._run(pose, activation, training))
        if fused := self._fused_transform(ops.shape(pose)[1], pose.shape[2]):
            return self._narrow(*self._run(pose, activation, training, *fused))
        votes, activation = self._call_transform(pose, activation)
        return self._narrow(*self._run(votes, activation, training))

    def _fused_transform(
        self, children: int, child_dim: int
    ) -> tuple[VoteFunction, Tensors] | None:
        """The transform as a function and weights, unless it has to be called."""
        transform = self.transform_layer
        if (
            not isinstance(transform, Transform)
            or type(transform).call is not Transform.call
            or transform.activity_regularizer is not None
        ):
            return None
        weights = transform._weights_for(children, child_dim, self._normalizes)
        return transform._vote, tuple(map(self._wide, weights))

    def _call_transform(self, pose: Tensor, activation: Tensor) -> Tensors:
        assert self.transform_layer is not None
        votes = self.transform_layer((pose, activation))
        if isinstance(votes, tuple | list):
            votes, activation = votes
        return self._wide(votes), self._wide(activation)

    def _run(
        self,
        pose: Tensor,
        activation: Tensor,
        training: bool | None,
        vote: VoteFunction | None = None,
        weights: Tensors = (),
        window: Window | None = None,
    ) -> Tensors:
        """Routes `pose`, which holds votes if there is no `vote` function."""
        algorithm = self._algorithm()
        self._path_taken = "portable" if algorithm else "reference"
        plan = Plan(
            algorithm=algorithm or self._route_by_subclass,
            vote=vote,
            weight_count=len(weights),
            window=window,
            pools=self._pools,
            plain=algorithm is None or backend.exporting(),
            return_couplings=self.return_couplings or self._observer is not None,
            recompute=self.recompute,
        )
        compile_it = self.jit_compile
        if compile_it == "auto":
            compile_it = self._compiles_well() and plan.pays_to_compile(pose, weights)
        run = backend.compiled(plan) if compile_it and not plan.plain else plan
        results = run(pose, activation, *weights, *self._settings(training))
        if self._observer is not None:
            self._observer(results[2])
        return results[: 3 if self.return_couplings else 2]

    def _route_by_subclass(self, votes: Votes) -> Routed:
        pose, activation = self.route(
            ops.transpose(votes.values(), (3, 1, 0, 2)), ops.transpose(votes.activation)
        )
        return Routed(batch_last(pose, 2), batch_last(activation, 1))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        (batch, children, _), _ = self._check_input(input_shape)
        return self._output_shapes((batch,), children)

    def _output_shapes(self, leading: capsules.Shape, children: int | None) -> tuple:
        parents = (*leading, self.num_capsules)
        couplings = [(*parents, children)] if self.return_couplings else []
        return ((*parents, self.capsule_dim), parents, *couplings)


class IterativeRouting(Routing):
    """A routing with couplings, which it refines over several iterations."""

    _arguments = (*Routing._arguments, "iterations", "return_couplings")

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        iterations: int,
        return_couplings: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.iterations = checks.positive_int("iterations", iterations)
        self.return_couplings = checks.one_of(
            "return_couplings", return_couplings, (True, False)
        )


def check_wrapped(routing: Any) -> Routing:
    if not isinstance(routing, Routing):
        raise ValueError(
            "Expected `routing` to be a routing layer, such as `EMRouting(8, 16)`. "
            f"Received: routing={routing!r}"
        )
    return routing
