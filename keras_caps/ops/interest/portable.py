"""The portable path of interest routing, from first logits of zero."""

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.vectors import direction_and_length, squashed_length
from keras_caps.ops.votes import Routed, Votes


def route(votes: Votes, _first_logits: Tensor, iterations: int) -> Routed:
    def squashed(total: Tensor) -> tuple[Tensor, Tensor]:
        pose, length = direction_and_length(total, axis=1)
        return pose, squashed_length(length)

    # As in dynamic routing, the sum of the earlier outputs is the only state.
    query = None
    for _ in range(iterations - 1):
        pose, activation = squashed(ops.stop_gradient(votes.pool(query)))
        query = pose * activation + (0 if query is None else query)
    if query is None:
        pose, activation = squashed(votes.pool(None))
        return Routed(pose, activation[:, 0], lambda: votes.couplings(0 * pose))
    couplings = ops.stop_gradient(votes.couplings(query))
    pose, activation = squashed(votes.weigh(couplings))
    return Routed(pose, activation[:, 0], lambda: couplings)
