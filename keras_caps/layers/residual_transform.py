from collections.abc import Callable
from typing import Any

from keras import ops

from keras_caps.layers.base import normal, saveable
from keras_caps.layers.transform import Transform
from keras_caps.ops import checks
from keras_caps.ops.transforms import Residual


@saveable
class ResidualTransform(Transform):
    """Votes by a dense residual block for each parent and child.

    `vote = shortcut(pose) + relu(pose @ W1 + b1) @ W2 + b2`. The shortcut is the
    identity, or a learned matrix where the dimension changes.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a vote.
        hidden_dim: The width of the block. By default, `capsule_dim`.
        bias_initializer: For `b1` and `b2`. By default they start at zero.
        bias_regularizer: For `b1` and `b2`.
        bias_constraint: For `b1` and `b2`.
        **kwargs: As for `LinearTransform`.

    Input shape:
        Capsules: `[batch, children, child_dim]` and `[batch, children]`.

    Output shape:
        Votes `[batch, parents, children, dim]`, and the children's activation.

    Example:

    >>> votes = keras_caps.ResidualTransform(25, 15)(np.ones((2, 32, 8)))
    >>> pose, activation = keras_caps.EMRouting(25, 15)(votes)
    >>> tuple(pose.shape)
    (2, 25, 15)

    Reference:
        Bahadori, 2018: Spectral capsule networks.
    """

    _arguments = (*Transform._arguments, "hidden_dim")
    _maths = Residual

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        hidden_dim: int | None = None,
        bias_initializer: Any = None,
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.hidden_dim = checks.positive_int(
            "hidden_dim", capsule_dim if hidden_dim is None else hidden_dim
        )
        self._set_weight_options(
            "bias", bias_initializer, bias_regularizer, bias_constraint
        )

    def _build(self, children: int, child_dim: int) -> None:
        parents, hidden, dim = self.num_capsules, self.hidden_dim, self.capsule_dim
        self.hidden_kernel = self._add_matrices(
            "hidden_kernel",
            (children, child_dim, parents, hidden),
            1,
            normal(2 / child_dim),
        )
        self.hidden_bias = self._add_weight_of(
            "bias", "hidden_bias", (children, parents, hidden)
        )
        self.output_kernel = self._add_matrices(
            "output_kernel", (children, parents, hidden, dim), 2, normal(0.5 / hidden)
        )
        self.output_bias = self._add_weight_of(
            "bias", "output_bias", (children, parents, dim), self._starting_bias()
        )
        self.shortcut_kernel = None
        if child_dim != dim:
            self.shortcut_kernel = self._add_matrices(
                "shortcut_kernel",
                (children, child_dim, parents, dim),
                1,
                normal(1 / child_dim),
            )

    def _starting_bias(self) -> Callable | None:
        """One random bias for each parent, if the routing asks and the user has not."""
        if self.bias_initializer is not None or not self._shared_bias:
            return None
        draw = normal(self._shared_bias**2)
        return lambda shape, dtype: ops.tile(
            draw((1, *shape[1:]), dtype), (shape[0], 1, 1)
        )

    def _own_weights(self) -> list[Any]:
        weights = (
            self.output_bias,
            self.output_kernel,
            self.hidden_bias,
            self.hidden_kernel,
            self.shortcut_kernel,
        )
        return [weight for weight in weights if weight is not None]
