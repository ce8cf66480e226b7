from keras_caps.layers.base import saveable
from keras_caps.layers.transform import Transform
from keras_caps.ops.transforms import Linear


@saveable
class LinearTransform(Transform):
    """Votes by one matrix for each parent and child: `vote = pose @ W`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a vote.
        shared: Use one matrix a parent for all children, whose number may then vary.
        kernel_initializer: By default, votes start at the scale of the poses.
        kernel_regularizer: For the kernel, `[children, child_dim, parents, dim]`.
        kernel_constraint: For the kernel.

    Input shape:
        Capsules: `[batch, children, child_dim]` and `[batch, children]`.

    Output shape:
        Votes `[batch, parents, children, dim]`, and the children's activation.

    Example:

    >>> votes, activation = keras_caps.LinearTransform(10, 16)(np.ones((2, 32, 8)))
    >>> tuple(votes.shape)
    (2, 10, 32, 16)

    Reference:
        Sabour, Frosst and Hinton, 2017: Dynamic routing between capsules.
    """

    _maths = Linear

    def _build(self, children: int, child_dim: int) -> None:
        shape = children, child_dim, self.num_capsules, self.capsule_dim
        self.kernel = self._add_matrices("kernel", shape, 1, self._starting(child_dim))
