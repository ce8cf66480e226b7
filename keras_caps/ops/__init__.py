"""The maths of routing: pure functions on tensors, with no weights.

Votes are `[..., parents, children, dim]` in every public function.
"""

from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.routings.agglomerative import agglomerative_routing
from keras_caps.ops.routings.dynamic import dynamic_routing
from keras_caps.ops.routings.em import em_routing
from keras_caps.ops.routings.spectral import spectral_routing
from keras_caps.ops.vectors import squash

__all__ = [
    "Algorithm",
    "Children",
    "agglomerative_routing",
    "dynamic_routing",
    "em_routing",
    "spectral_routing",
    "squash",
]
