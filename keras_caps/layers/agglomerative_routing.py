from typing import Any

from keras_caps.backend import Tensors
from keras_caps.layers import annealing
from keras_caps.layers.base import saveable
from keras_caps.layers.routing import IterativeRouting
from keras_caps.ops import Children, checks
from keras_caps.ops.routings.agglomerative import Agglomerative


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
            over the training steps.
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

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 5,
        temperature: annealing.Annealed = 0.1,
        cooling: float = 1.0,
        return_couplings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_capsules, capsule_dim, iterations, return_couplings, **kwargs
        )
        self.temperature = annealing.check_annealed("temperature", temperature)
        self.cooling = checks.positive_number("cooling", cooling)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.step = annealing.add_step_counter(self)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Agglomerative(self.iterations)
        final = annealing.advance(self, self.temperature, training)
        temperatures = algorithm.temperatures(final, self.cooling)
        return self.run(algorithm, children, temperatures, training=training)

    def vote_gain(self, children: float | None, child_dim: int) -> float:
        # The scale changes no output, but small weights turn quickly under Adam.
        return 0.3
