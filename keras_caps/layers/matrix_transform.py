import math
from typing import Any

from keras_caps.layers.base import saveable
from keras_caps.layers.transform import Transform
from keras_caps.ops.transforms import Matrix


@saveable
class MatrixTransform(Transform):
    """Reads each pose as a square matrix, row by row, and votes `M @ W`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: A square number, 16 for 4x4 poses. The children's must be equal.
        **kwargs: As for `LinearTransform`. The kernel is
            `[children, side, parents, side]`.

    Input shape:
        Capsules: `[batch, children, dim]` and `[batch, children]`.

    Output shape:
        Votes `[batch, parents, children, dim]`, and the children's activation.

    Example:

    >>> votes, activation = keras_caps.MatrixTransform(5, 16)(np.ones((2, 32, 16)))
    >>> tuple(votes.shape)
    (2, 5, 32, 16)

    Reference:
        Hinton, Sabour and Frosst, 2018: Matrix capsules with EM routing.
    """

    _maths = Matrix

    def __init__(self, num_capsules: int, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self._side = math.isqrt(self.capsule_dim)
        if self._side**2 != self.capsule_dim:
            raise ValueError(
                "Matrix poses expect `capsule_dim` to be a square number, such as 16. "
                f"Received: capsule_dim={capsule_dim}"
            )

    def _build(self, children: int, child_dim: int) -> None:
        if child_dim != self.capsule_dim:
            raise ValueError(
                f"Matrix poses expect children of the parents' dim, {self.capsule_dim}."
                f" Received: children of dim {child_dim}"
            )
        shape = children, self._side, self.num_capsules, self._side
        self.kernel = self._add_matrices("kernel", shape, 1, self._starting(self._side))
