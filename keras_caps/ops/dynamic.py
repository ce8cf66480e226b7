"""Dynamic routing (Sabour et al. 2017; Algorithm 1 in Wang and Liu 2018)."""

import dataclasses

from keras import ops

from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.vectors import direction_and_length, squashed_length, widen
from keras_caps.ops.votes import (
    Routed,
    Votes,
    held_votes,
    public_results,
    relative_entropy,
)


@dataclasses.dataclass(frozen=True)
class Dynamic:
    iterations: int
    kl_weight: float

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.positive_number("kl_weight", self.kl_weight)

    def __call__(self, votes: Votes) -> Routed:
        # A logit is the sum of a vote's agreements with all earlier outputs, which
        # is its agreement with their sum. So that sum is the only state.
        query = None
        queries, gains = [], []
        for _ in range(self.iterations):
            pose, length = direction_and_length(votes.pool(query), axis=1)
            activation = squashed_length(length)
            queries.append(ops.zeros_like(pose) if query is None else query)
            gains.append(activation * length)
            query = queries[-1] + activation * pose / self.kl_weight

        def objective() -> Tensor:
            new = [votes.couplings(query) for query in queries]
            moves = map(relative_entropy, new, new[:1] + new[:-1])
            gain = ops.sum(ops.stack(gains), axis=(1, 2))
            return self.kl_weight * ops.stack(list(moves)) - gain

        return Routed(
            pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
        )


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    kl_weight: float = 1.0,
    return_couplings: bool = False,
    return_objective: bool = False,
) -> Tensors:
    """Routes by agreement, with logits that add up over the iterations.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        iterations: Rounds of routing. The first has uniform couplings.
        kl_weight: Alpha in Equation 1 of Wang and Liu: how strongly the couplings are
            held to those of the round before. 1 is the algorithm of Sabour et al.
        return_couplings: Also return the last couplings, `[..., parents, children]`.
        return_objective: Also return Equation 1 after each round, `[..., iterations]`.

    Returns:
        Unit poses `[..., parents, dim]`, activations `[..., parents]`, then what else
        was asked for. Pose times activation is the paper's squashed vector.

    Example:

    >>> pose, activation = keras_caps.ops.dynamic_routing(np.ones((2, 10, 32, 16)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 10, 16), (2, 10))
    """
    votes, dtype = widen(votes)
    checks.check_votes(votes.shape)
    return public_results(
        Dynamic(iterations, kl_weight)(held_votes(votes)),
        ops.shape(votes)[:-3],
        dtype,
        couplings=return_couplings,
        objective=return_objective,
    )
