"""The fused path of self-routing. Its settings are the logits' kernel and bias."""

from types import SimpleNamespace
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.pooling import weigh
from keras_caps.ops.fused.pools import Terms, pool_of
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.fused.transforms import add_outer, by_example, times
from keras_caps.ops.lanes import Arena, Array, Variable, loop, scratch
from keras_caps.ops.routings.self_routing import EPSILON


def _child_dim(bundle: Bundle) -> int:
    assert bundle.sizes.transform
    return bundle.sizes.transform.child_dim


def _couple(bundle: Bundle, pose: Array) -> Array:
    tile, table, size = bundle.tile, bundle.table(), _child_dim(bundle)
    kernel = bundle.given.setting0.shaped(size, tile.parents_in_group)
    bias = bundle.given.setting1.shaped(tile.parents_in_group)
    for link in loop(bundle.link_count):
        for j in loop(bundle.count):
            row, own = bundle.weight_row(link, j), table.at(link * tile.sizes.parents)
            for p in loop(tile.sizes.parents):
                logit = Variable(tile.parent_setting(bias[row], p))
                for i in range(size):
                    logit += pose[j, i] * tile.parent_setting(kernel[row, i], p)
                own[p, j] = logit
    bundle.softmax(table)
    return table


def _pull_logits(bundle: Bundle, pose: Array, grad_logits: Array) -> None:
    given, size, parents = bundle.given, _child_dim(bundle), bundle.sizes.parents
    for link in loop(bundle.link_count):
        for j in loop(bundle.count):
            upstream = scratch(parents)
            for p in loop(parents):
                upstream[p] = grad_logits[link * parents + p, j]
            kernel = given.setting0.shaped(size, parents)[bundle.weight_row(link, j)]
            put = blocks.adding_to(bundle.grad_pose[j])
            times(upstream, kernel.flipped(), parents, size, put)
            examples, row = by_example(upstream, parents), bundle.gradient_row(link, j)
            grad_kernel = given.grad_setting0.shaped(size, parents)[row]
            grad_bias = given.grad_setting1.shaped(1, parents)[row]
            add_outer(pose[j], examples, size, parents, grad_kernel)
            add_outer(None, examples, 1, parents, grad_bias)


class SelfKernels(Kernels):
    settings_by_child = True

    @property
    def sweeps(self) -> int:
        return 2

    def kept(self, new: Arena, counts: Counts) -> Any:
        """`weight` is a parent's share of `mass`, its children's activation."""
        parents = counts.parents
        return SimpleNamespace(
            pose=new(parents, counts.dim),
            pooled=new(1, parents, counts.width),
            **{name: new(parents) for name in ("activation", "weight", "mass")},
        )

    def work(self, new: Arena, counts: Counts) -> Any:
        parents = counts.parents
        return SimpleNamespace(
            grad_pose=new(parents, counts.dim),
            grad_total=new(1, parents, counts.dim),
            grad_pooled=new(1, parents, counts.width),
            **{
                f"grad_{name}": new(parents)
                for name in ("activation", "weight", "mass")
            },
        )

    def forward(self, tile: Tile, kept: Any) -> None:
        dim, votes = tile.sizes.dim, pool_of(tile)
        sums = kept.pooled, kept.pose, kept.weight, kept.mass
        for array, size in zip(sums, (tile.sizes.width, dim, 1, 1), strict=True):
            blocks.clear(array, tile.parents * size)
        for bundle in tile.bundles():
            shares, mass = _couple(bundle, bundle.poses()), Variable()
            bundle.return_couplings(shares, 0)
            weigh(bundle, shares)
            for j in loop(bundle.count):
                mass += bundle.activation[j]
            for row, parent, _ in bundle.parents():
                weight = Variable()
                for j in loop(bundle.count):
                    weight += shares[row, j]
                kept.weight[parent] += weight
                kept.mass[parent] += mass
            votes.pool(bundle, shares, kept.pooled[0])
        votes.unfold(kept.pooled[0], kept.pose)
        for p in loop(tile.parents):
            inverse = 1 / (kept.weight[p] + EPSILON)
            activation = Variable(kept.weight[p] / (kept.mass[p] + EPSILON))
            for d in loop(dim):
                kept.pose[p, d] *= inverse
                activation += 0 * kept.pose[p, d]  # NaN where the pose is
            kept.activation[p] = activation

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        dim, grad_total = tile.sizes.dim, work.grad_total[0]
        for p in loop(tile.parents):
            inverse = 1 / (kept.weight[p] + EPSILON)
            for d in loop(dim):
                grad_total[p, d] = work.grad_pose[p, d] * inverse
            upstream = work.grad_activation[p] / (kept.mass[p] + EPSILON)
            work.grad_weight[p] = upstream - blocks.dot(
                dim, grad_total[p], kept.pose[p]
            )
            work.grad_mass[p] = -upstream * kept.activation[p]
        pool_of(tile).fold(grad_total, work.grad_pooled[0])

    def pull(
        self, bundle: Bundle, kept: Any, work: Any, grad_activation: Array
    ) -> None:
        pose, table, votes = bundle.poses(), bundle.table(), pool_of(bundle.tile)
        couplings = _couple(bundle, pose)
        votes.agree(bundle, work.grad_pooled[0], table)
        for row, parent, _ in bundle.parents():
            grad_weight, grad_mass = work.grad_weight[parent], work.grad_mass[parent]
            for j in loop(bundle.count):
                grad_activation[j] += couplings[row, j] * grad_weight + grad_mass
                table[row, j] = (table[row, j] + grad_weight) * bundle.activation[j]
        bundle.add_upstream(table, 0)
        bundle.softmax_gradient(couplings, table)
        factors = couplings.shaped(1, bundle.sizes.bundle)
        votes.pull(bundle, [Terms(factors, work.grad_pooled, 1)], grad_activation)
        votes.pull_weights(bundle, kept.pooled, work.grad_total, 1)
        _pull_logits(bundle, pose, table)
