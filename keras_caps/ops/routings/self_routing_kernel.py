"""The kernel of self-routing. Its settings are the logits' kernel and bias."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from keras_caps.backend.native.ir import Whole, loop
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.biases import add_bias, add_bias_gradient
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.lanes import Arena, Array, Variable, scratch
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.pools import Terms, pool_for
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.fused.transforms import Linear
from keras_caps.ops.fused.wave import Wave
from keras_caps.ops.routings.self_routing import EPSILON


def _router(sizes: Sizes) -> Linear:
    """The logits are votes of one entry."""
    return Linear(sizes.child_dim, sizes.parents, 1)


def _step_table(bundle: Bundle) -> Array:
    """A table in which the parents of a step lie together, as a transform has them."""
    return scratch(bundle.sizes.bundle, bundle.sizes.parents).flipped()


def _couplings(bundle: Bundle, pose: Array) -> Array:
    logits, couplings = _step_table(bundle), bundle.table()
    for j in loop(bundle.count):
        _router(bundle.sizes).vote_step(
            pose[j], bundle.settings(j, 0), logits.across(j)
        )
    add_bias(bundle, 1, logits)
    bundle.softmax(logits, couplings)
    return couplings


class SelfKernels(Kernels):
    """`mass` is the children's total activation, and `weight` a parent's share."""

    settings_by_child = True
    sweeps = 1

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        return SimpleNamespace(
            pose=new(sizes.parents, sizes.dim),
            activation=new(sizes.parents),
            **vars(self.block_sums(new, sizes)),
        )

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        grad = self.saved_for_backward(new, sizes, steps)
        grad.total = new(sizes.parents, sizes.dim)
        return grad

    def block_sums(self, new: Arena, sizes: Sizes) -> Any:
        pooled = new(sizes.parents, sizes.padded_width)
        return SimpleNamespace(pooled=pooled, weight=new(sizes.parents), mass=new(1))

    def forward(self, wave: Wave) -> None:
        sizes, votes = wave.sizes, pool_for(wave.sizes)
        assert not sizes.shares_children, "Each window has a softmax of its own."
        for bundle in wave.sweep():
            couplings = _couplings(bundle, bundle.poses())
            bundle.return_couplings(couplings)
            shares = bundle.weighted(couplings)
            for j in loop(bundle.count):
                bundle.sums.mass[0] += bundle.activation[j]
            for p, j in bundle.cells():
                bundle.sums.weight[p] += shares[p, j]
            votes.pool(bundle, shares, bundle.sums.pooled)
        for tile in wave.tiles():
            saved = tile.saved
            tile.add_up(
                lambda sums: sums.pooled,
                sizes.parents * sizes.padded_width,
                saved.pooled,
            )
            tile.add_up(lambda sums: sums.weight, sizes.parents, saved.weight)
            tile.add_up(lambda sums: sums.mass, 1, saved.mass)
            blocks.clear(saved.pose, sizes.parents * sizes.dim)
            votes.unfold(tile, saved.pooled, saved.pose)
            for p in loop(sizes.parents):
                inverse = 1 / (saved.weight[p] + EPSILON)
                activation = Variable(saved.weight[p] / (saved.mass[0] + EPSILON))
                for d in loop(sizes.dim):
                    saved.pose[p, d] *= inverse
                    activation += 0 * saved.pose[p, d]  # This passes NaN on.
                saved.activation[p] = activation

    def backward(self, wave: Wave) -> None:
        dim, votes = wave.sizes.dim, pool_for(wave.sizes)
        for tile in wave.tiles():
            saved, grad = tile.saved, tile.grad
            grad.mass[0] = 0
            for p in loop(tile.parents):
                inverse = 1 / (saved.weight[p] + EPSILON)
                for d in loop(dim):
                    grad.total[p, d] = grad.pose[p, d] * inverse
                upstream = grad.activation[p] / (saved.mass[0] + EPSILON)
                grad.weight[p] = upstream - blocks.dot(
                    dim, grad.total[p], saved.pose[p]
                )
                grad.mass[0] -= upstream * saved.activation[p]
            votes.fold(tile, grad.total, grad.pooled)

        def pairs(tile: Tile) -> Iterator[tuple[Array, Array]]:
            yield tile.saved.pooled, tile.grad.total

        votes.weight_gradient(wave, pairs)

    def vote_gradients(self, bundle: Bundle, grad_activation: Array) -> None:
        sizes, grad, votes = bundle.sizes, bundle.grad, pool_for(bundle.sizes)
        pose, grad_logits = bundle.poses(), _step_table(bundle)
        couplings, table = _couplings(bundle, pose), votes.agree(bundle, grad.pooled)
        for j in loop(bundle.count):
            total = Variable(grad.mass[0])
            for p in loop(sizes.parents):
                total += couplings[p, j] * grad.weight[p]
                table[p, j] = (table[p, j] + grad.weight[p]) * bundle.activation[j]
            grad_activation[j] += total
        bundle.add_upstream(table)
        means = bundle.coupled_means(couplings, table)
        bundle.softmax_gradient(couplings, table, means, grad_logits)
        factors = couplings.shaped(sizes.parents, sizes.bundle)
        vectors = grad.pooled.shaped(sizes.parents, sizes.padded_width)
        votes.vote_gradients(bundle, [Terms(factors, vectors, 1)], grad_activation)
        add_bias_gradient(bundle, 1, grad_logits)
        for j in loop(bundle.count):
            _router(sizes).backward_step(
                pose[j],
                bundle.settings(j, 0),
                grad_logits.across(j),
                bundle.grad_pose[j],
            )
