"""EM routing (Hinton, Sabour and Frosst 2018), with a floor under the variance."""

import dataclasses
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, gaussians, select
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.gaussians import EPSILON
from keras_caps.ops.vectors import agreement, pooled, widen
from keras_caps.ops.votes import Routed, Votes

_LAMBDA_BASE = 0.95  # the authors' schedule is proportional to 1 - 0.95^iteration


@dataclasses.dataclass(frozen=True)
class ExpectationMaximisation(Algorithm):
    """Procedure 1 of the paper. It takes `beta_u` and `beta_a`, each `[parents]`."""

    iterations: int
    inverse_temperature: float
    normalize_cost: bool
    variance_floor: float
    suits_accelerators = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.positive_number("inverse_temperature", self.inverse_temperature)
        checks.one_of("normalize_cost", self.normalize_cost, (True, False))
        checks.positive_number("variance_floor", self.variance_floor)

    @property
    def lambdas(self) -> list[float]:
        """The inverse temperature of each iteration."""
        rises = [1 - _LAMBDA_BASE ** (t + 1) for t in range(self.iterations)]
        return [self.inverse_temperature * (rise / rises[-1]) for rise in rises]

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        (beta_u, beta_a), votes = tensors, children.votes
        dim = ops.cast(ops.shape(votes)[-1], votes.dtype)
        logits = None  # [batch, parents, children]
        for iteration, sharpness in enumerate(self.lambdas):
            couplings = children.softmax(logits)
            shares = couplings * ops.expand_dims(children.activation, 1)
            weight = ops.sum(shares, axis=-1)
            shares = shares / ops.expand_dims(weight + EPSILON, -1)
            mean = pooled(shares, votes)
            squares = ops.square(votes - ops.expand_dims(mean, 2))
            variance = pooled(shares, squares) + self.variance_floor
            log_sigma = 0.5 * ops.sum(ops.log(variance), axis=-1)
            if iteration == 0:
                divisor = dim * (1 + weight) if self.normalize_cost else 1.0
            logit = sharpness * (beta_a - weight * (dim * beta_u + log_sigma) / divisor)
            if iteration < self.iterations - 1:
                distance = agreement(squares, 0.5 / variance)
                prior = ops.log_sigmoid(logit) - log_sigma
                logits = ops.expand_dims(prior, -1) - distance
        return mean, ops.sigmoid(logit), couplings

    def portable(self, votes: Votes, beta_u: Tensor, beta_a: Tensor) -> Routed:
        beta_u, beta_a = ops.reshape(beta_u, (-1, 1)), ops.reshape(beta_a, (-1, 1))
        fitted: Tensors = ()
        for iteration, sharpness in enumerate(self.lambdas):
            previous = fitted
            weight, mean, variance = gaussians.moments(votes, *previous)
            variance = variance + self.variance_floor
            dim = ops.cast(ops.shape(mean)[1], mean.dtype)
            if iteration == 0:
                # Uniform couplings give every parent the average weight.
                divisor = dim * (1 + weight[:, 0]) if self.normalize_cost else 1.0
            log_sigma = 0.5 * ops.sum(ops.log(variance), axis=1)
            cost = weight[:, 0] * (dim * beta_u + log_sigma)
            logit = sharpness * (beta_a - cost / divisor)
            fitted = mean, 0.5 / variance, ops.log_sigmoid(logit) - log_sigma
        return Routed(
            mean, ops.sigmoid(logit), lambda: gaussians.couplings(votes, mean, previous)
        )

    def kernels(self) -> Any:
        from keras_caps.ops.routings.em_kernel import EMKernels

        return EMKernels(self)


def em_routing(
    votes: Tensor,
    activation: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    *,
    iterations: int = 3,
    inverse_temperature: float = 1.0,
    normalize_cost: bool = True,
    variance_floor: float = 5e-4,
    return_couplings: bool = False,
    compute_path: str = "auto",
) -> Tensors:
    """Fits one Gaussian for each parent to the votes.

    The paper's constants are `normalize_cost=False` and
    `inverse_temperature=0.01 * (1 - 0.95**iterations)`.

    Args:
        votes: `[..., parents, children, dim]`.
        activation: The children's, `[..., children]`.
        beta_u: The cost of each unit of data, `[parents]` or a scalar.
        beta_a: The offset of the activation, `[parents]` or a scalar.
        iterations: The number of M-steps.
        inverse_temperature: Lambda in the last M-step. It rises to that as
            `1 - 0.95**iteration`.
        normalize_cost: Divide the cost by `dim * (1 + average data per parent)`, so
            that one lambda suits layers of every size.
        variance_floor: Added to every variance.
        return_couplings: Also return the last couplings, `[..., parents, children]`.
        compute_path: As for `Routing`.

    Returns:
        Poses `[..., parents, dim]`, activations `[..., parents]`, then the couplings
        if asked for.

    Example:

    >>> votes, activation = np.ones((2, 10, 32, 16)), np.ones((2, 32))
    >>> pose, activation = keras_caps.ops.em_routing(votes, activation, 0.0, 0.0)
    >>> tuple(pose.shape)
    (2, 10, 16)
    """
    wide, _ = widen(votes)
    activation, beta_u, beta_a = (
        ops.cast(widen(x)[0], wide.dtype) for x in (activation, beta_u, beta_a)
    )
    checks.check_votes(wide.shape, activation.shape)
    for name, beta in ("beta_u", beta_u), ("beta_a", beta_a):
        if len(beta.shape) and not checks.shapes_agree(beta.shape, wide.shape[-3:-2]):
            raise ValueError(
                f"Expected `{name}` to be a scalar or of shape [parents]. Received: "
                f"{name}.shape={tuple(beta.shape)}, votes.shape={tuple(wide.shape)}"
            )
    algorithm = ExpectationMaximisation(
        iterations, inverse_temperature, normalize_cost, variance_floor
    )
    betas = (ops.broadcast_to(x, ops.shape(wide)[-3:-2]) for x in (beta_u, beta_a))
    options = select.Options(compute_path, return_couplings)
    return select.on_votes(algorithm, options, votes, activation, *betas)
