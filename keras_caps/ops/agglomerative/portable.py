"""The portable path of agglomerative routing."""

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.vectors import direction_and_length
from keras_caps.ops.votes import Routed, Votes, relative_entropy


def route(votes: Votes, temperatures: list[Tensor]) -> Routed:
    pose, length = direction_and_length(votes.pool(None), axis=1)
    queries, lengths = [ops.zeros_like(pose)], [length]
    for alpha in temperatures[1:]:
        queries.append(pose / alpha)
        pose, length = direction_and_length(votes.pool(queries[-1]), axis=1)
        lengths.append(length)
    activation = length / (1 + ops.max(length, axis=0, keepdims=True))

    def objective() -> Tensor:
        values = []
        for query, length, alpha in zip(queries, lengths, temperatures, strict=True):
            couplings = votes.couplings(query)
            order = relative_entropy(couplings, ops.ones_like(couplings))
            values.append(alpha * order - ops.sum(length, axis=(0, 1)))
        return ops.stack(values)

    return Routed(
        pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
    )
