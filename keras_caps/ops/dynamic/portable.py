"""The portable path of dynamic routing."""

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.vectors import direction_and_length, squashed_length
from keras_caps.ops.votes import Routed, Votes, relative_entropy


def route(votes: Votes, iterations: int, kl_weight: float) -> Routed:
    # A logit is the sum of a vote's agreements with all earlier outputs, which
    # is its agreement with their sum. So that sum is the only state.
    query = None
    queries, gains = [], []
    for _ in range(iterations):
        pose, length = direction_and_length(votes.pool(query), axis=1)
        activation = squashed_length(length)
        queries.append(ops.zeros_like(pose) if query is None else query)
        gains.append(activation * length)
        query = queries[-1] + activation * pose / kl_weight

    def objective() -> Tensor:
        new = [votes.couplings(query) for query in queries]
        moves = map(relative_entropy, new, new[:1] + new[:-1])
        gain = ops.sum(ops.stack(gains), axis=(1, 2))
        return kl_weight * ops.stack(list(moves)) - gain

    return Routed(
        pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
    )
