"""The sums over an example's children from which a routing gets their scale."""

import dataclasses
import math

from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import select
from keras_caps.ops.vectors import pooled

# With fewer numbers an example, calling the kernel costs as much as it saves.
_SMALLEST_FOR_KERNEL = 3000
# A number of children that is not known yet, such as a text's length, is taken as this.
_USUAL_CHILDREN = 32


@dataclasses.dataclass(frozen=True)
class _Formulas:
    with_sum: bool

    def __call__(self, vectors: Tensor, activation: Tensor) -> Tensors:
        _, sets, _, dim = vectors.shape
        squared = ops.square(activation)
        # The gradient of `ops.mean` would divide a tensor as large as the vectors.
        energy = ops.sum(ops.sum(ops.square(vectors), axis=3), axis=1) * squared
        found = [ops.sum(x, axis=1) for x in (activation, squared, energy / sets / dim)]
        if self.with_sum:
            sums = pooled(ops.expand_dims(activation, 1), vectors)
            found.append(ops.mean(ops.square(sums), axis=(1, 2)))
        return vectors, *found


def moments(
    vectors: Tensor, activation: Tensor, with_sum: bool, options: select.Options
) -> Tensors:
    """Four sums over the children, each `[batch]`, in one pass where a kernel can run.

    Args:
        vectors: `[batch, sets, children, dim]`: poses as one set, or votes.
        activation: `[batch, children]`.
        with_sum: Whether the fourth sum is wanted.
        options: Those of the routing.

    Returns:
        The vectors, and then `Σa`, `Σa²`, `Σa² mean(v²)` and `mean((Σa v)²)`, with the
        means over `sets` and `dim`. Go on with these vectors: the kernel then adds up
        their gradients itself, several times faster than a TensorFlow graph does.
    """
    formulas, (batch, sets, children, dim) = _Formulas(with_sum), vectors.shape
    count = children if isinstance(children, int) else _USUAL_CHILDREN
    is_large = batch != 0 and math.prod((sets, count, dim)) >= _SMALLEST_FOR_KERNEL
    if not (is_large and select.allows_kernel(options, (vectors, activation))):
        return formulas(vectors, activation)
    from keras_caps.backend.native import threads
    from keras_caps.ops.fused.moments import Backward, Forward

    threads.use(backend.thread_count())
    passes = Forward(int(dim), with_sum), Backward(int(dim), with_sum)
    return tuple(backend.fused(*passes, formulas)(vectors, activation))
