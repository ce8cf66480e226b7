"""Spectral routing by a full decomposition, and the rule for the pose's sign.

The decomposition's own gradient is not finite where two singular values tie.
"""

import math

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.spectral.top_eigenpair import dot, inverse
from keras_caps.ops.vectors import direction_and_length, einsum

# The squared cosine to the sum of the votes, and that sum's square over their energy,
# below which the sign of the cosine is rounding error.
CLEAR_OF_ROUNDING = 1e-8, 1e-10


def fixed_direction(index: Tensor) -> Tensor:
    """Irrational, so that no vector of small whole numbers is orthogonal to it."""
    return 1 / (index + math.pi)


def oriented(vector: Tensor, total: Tensor, inverse_energy: Tensor) -> Tensor:
    """Points it along `total`, or where that is unclear along the fixed direction."""
    along, (relative, absolute) = dot(vector, total), CLEAR_OF_ROUNDING
    margin = (along * along - relative * dot(total, total)) * inverse_energy
    fixed = fixed_direction(ops.cast(ops.arange(ops.shape(total)[-1]), total.dtype))
    backwards = ops.where(margin > absolute, along, dot(vector, fixed)) < 0
    return vector * (1 - 2 * ops.cast(backwards, total.dtype))


def shares(along_pose: Tensor, children_axis: int) -> Tensor:
    """Each child's part of `s1^2`: the top left singular vector, squared."""
    return ops.square(direction_and_length(along_pose, children_axis)[0])


def route(children: Children) -> Tensors:
    votes = children.weighted_votes
    _, singular, rows = ops.svd(votes, full_matrices=False)
    energy = dot(singular, singular)  # [batch, parents, 1]
    pose = oriented(rows[..., 0, :], ops.sum(votes, axis=2), inverse(energy))
    ratio = singular[..., :1] ** 2 * inverse(energy)
    pose = pose * ops.cast(ratio > 0, pose.dtype)
    couplings = shares(einsum("bpnd,bpd->bpn", votes, pose), -1)
    return pose, ops.squeeze(ratio, -1), couplings
