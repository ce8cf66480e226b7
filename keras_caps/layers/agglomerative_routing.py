from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import annealing
from keras_caps.layers.base import saveable
from keras_caps.layers.scaled_routing import (
    IterativeRouting,
    log,
)
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import Children, checks, terms
from keras_caps.ops.routings.agglomerative import Agglomerative

# The votes and the temperature are both multiplied by this, which changes no coupling.
# The algorithm's `|s| / (1 + max |s|)` then stays far enough from 1 to be undone.
_SHRINK = 2.0**-14


@saveable
class AgglomerativeRouting(IterativeRouting):
    """Routing as fuzzy clustering of the votes, with an objective that it lowers.

    Couplings are `softmax(<vote, pose> / temperature)`. With `s` the coupled sum of a
    parent's votes, the pose is `s / |s|`, and after the last round the activation is
    `|s| / (1 + max |s|)`, the maximum being over the parents.

    Linear and matrix transforms are divided by each pair's Frobenius norm. Other
    votes pass as they are.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        iterations: Rounds of routing. The first has uniform couplings.
        temperature: The paper's alpha in the last round: a number, or a Keras schedule
            over the training steps. By default 1, and as published 0.1.
        cooling: How many times hotter the first round is than the last. The rounds
            between fall geometrically.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default.

    Example:

    >>> falling = keras.optimizers.schedules.PolynomialDecay(0.3, 1000, 0.03)
    >>> layer = keras_caps.AgglomerativeRouting(4, 16, temperature=falling)
    >>> tuple(layer(np.ones((2, 32, 8)))[0].shape)
    (2, 4, 16)

    Reference:
        Wang and Liu, 2018: An optimization view on dynamic routing between capsules.
    """

    _arguments = (*IterativeRouting._arguments, "temperature", "cooling")
    normalizes_transform = True
    _weighs_votes = True

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 5,
        temperature: annealing.Annealed | None = None,
        cooling: float = 1.0,
        return_couplings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_capsules,
            capsule_dim,
            iterations=iterations,
            return_couplings=return_couplings,
            **kwargs,
        )
        self.temperature = (
            None
            if temperature is None
            else annealing.check_annealed("temperature", temperature)
        )
        self.cooling = checks.positive_number("cooling", cooling)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.step = annealing.add_step_counter(self)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Agglomerative(self.iterations)
        usual = 0.1 if self.as_published else 1.0
        final = annealing.advance(self, self.temperature or usual, training)
        temperatures = algorithm.temperatures(final, self.cooling)
        if not self.as_published:
            temperatures = temperatures * _SHRINK
        return self.run(algorithm, children, temperatures, training=training)

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        # The scale changes no output, but small weights turn quickly under Adam.
        return 0.3

    def _child_weight(self, sizes: Sizes) -> float:
        return _SHRINK

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        length = measure / (_SHRINK * (1 - terms.largest(measure)))
        # As in the paper, a sum is compared with the other parents' sums and with a
        # constant: here the length that it would have by chance.
        usual = (sizes.reach + terms.total(length)) / self.num_capsules
        return 2 * (log(length) - log(usual)) + 0.5
