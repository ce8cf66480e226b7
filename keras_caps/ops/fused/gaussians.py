"""The kernels of the routings that fit a Gaussian to each parent's votes."""

from types import SimpleNamespace
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.lanes import (
    Arena,
    Array,
    Index,
    Lanes,
    Variable,
    Whole,
    loop,
    maximum,
    when,
    where,
)


def _distance(vote: Lanes, mean: Lanes, precision: Lanes) -> Lanes:
    deviation = vote - mean
    return deviation * precision * deviation


def _add_vote(
    vote: Lanes, step: Lanes, spread: Lanes, mean: Variable, scatter: Variable
) -> None:
    # Welford's update: raw second moments would cancel to noise where votes agree.
    deviation = vote - mean
    mean += step * deviation
    scatter += spread * deviation * deviation


def _grad_share(
    vote: Lanes, mean: Lanes, grad_mean: Lanes, grad_variance: Lanes
) -> Lanes:
    deviation = vote - mean
    return deviation * (grad_mean + grad_variance * deviation)


def _add_pull(
    vote: Lanes, grad_logit: Lanes, first: Variable, second: Variable, mean: Lanes
) -> None:
    deviation = vote - mean
    pull = grad_logit * deviation
    first += pull
    second += pull * deviation


class Gaussians(Kernels):
    """A vote's logit is `prior - sum(precision * (vote - mean)^2)`."""

    fewest_in_bundle = 8

    def kept(self, new: Arena, counts: Counts) -> Any:
        parents, dim = counts.parents, counts.dim
        rounds = self.algorithm.iterations
        mean = new(rounds, parents, dim)
        return SimpleNamespace(
            mean=mean,
            pose=mean and mean[rounds - 1],
            activation=new(parents),
            couplings=new(rounds - 1, counts.pairs),  # from the second round on
            **{name: new(rounds, parents, dim) for name in ("variance", "precision")},
            **{name: new(rounds, parents) for name in ("weight", "prior")},
        )

    def work(self, new: Arena, counts: Counts) -> Any:
        """The rounds' gradients are as `_grad_share` takes them: over the weight."""
        parents, dim = counts.parents, counts.dim
        rounds = self.algorithm.iterations
        return SimpleNamespace(
            **{name: new(parents, dim) for name in ("grad_pose", "grad_precision")},
            **{name: new(parents) for name in ("grad_activation", "grad_prior")},
            **{
                name: new(rounds, parents, dim)
                for name in ("grad_mean", "grad_variance")
            },
            grad_weight=new(rounds, parents),
            grad_logits=new(rounds - 1, counts.pairs),
            grad_child=new(counts.children),
        )

    def _couple(self, bundle: Bundle, kept: Any, t: Index, couplings: Array) -> None:
        with when(t, 1):
            bundle.spread_evenly(couplings)
        with when(0, t):
            bundle.measure(
                couplings, _distance, kept.mean[t - 1], kept.precision[t - 1]
            )
            for row, parent, _ in bundle.parents():
                for j in loop(bundle.count):
                    couplings[row, j] = kept.prior[t - 1, parent] - couplings[row, j]
            bundle.softmax(couplings)
            bundle.save(couplings, kept.couplings[t - 1])

    def fit(self, tile: Tile, kept: Any, t: Index) -> None:
        """Makes a round's Gaussians, `prior` and `activation`.

        It finds the votes' `weight` and `mean`, and their scatter in `variance`.
        """
        raise NotImplementedError

    def fit_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        """Makes a round's `grad_mean`, `grad_variance` and `grad_weight`."""
        raise NotImplementedError

    def forward(self, tile: Tile, kept: Any) -> None:
        dim, rounds = tile.sizes.dim, self.algorithm.iterations
        for t in loop(rounds):
            mean, variance, weights = kept.mean[t], kept.variance[t], kept.weight[t]
            for array, size in (mean, dim), (variance, dim), (weights, 1):
                blocks.clear(array, tile.parents * size)
            for bundle in tile.bundles():
                steps, spreads = bundle.table(), bundle.table()
                self._couple(bundle, kept, t, steps)
                bundle.return_couplings(steps, rounds - 1 - t)
                for row, parent, _ in bundle.parents():
                    weight = Variable(weights[parent])
                    for j in loop(bundle.count):
                        share = steps[row, j] * bundle.activation[j]
                        new = weight + share
                        step = where(maximum(new, -new) < 1e-30, 0, share / new)
                        steps[row, j], spreads[row, j] = step, step * weight
                        weight.set(new)
                    weights[parent] = weight
                bundle.gather(_add_vote, [steps, spreads], [mean, variance])
            self.fit(tile, kept, t)

    def _grad_couplings(
        self,
        bundle: Bundle,
        kept: Any,
        work: Any,
        t: Whole,
        couplings: Array,
        sums: Array,
    ) -> Array:
        """Their gradient. It adds that of the children's activations to `sums`."""
        table, vectors = bundle.table(), (kept.mean, work.grad_mean, work.grad_variance)
        bundle.measure(table, _grad_share, *(x[t] for x in vectors))
        for row, parent, _ in bundle.parents():
            for j in loop(bundle.count):
                grad_share = table[row, j] + work.grad_weight[t, parent]
                sums[j] += couplings[row, j] * grad_share
                table[row, j] = grad_share * bundle.activation[j]
        return table

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        dim, last = tile.sizes.dim, self.algorithm.iterations - 1
        blocks.clear(work.grad_precision, tile.parents * dim)
        blocks.clear(work.grad_child, tile.counts.children)
        blocks.clear(work.grad_prior, tile.parents)
        for done in loop(last + 1):
            t = last - done
            self.fit_gradient(tile, kept, work, t, grad_settings)
            for p in loop(tile.parents):
                work.grad_activation[p] = work.grad_prior[p] = 0
                for d in loop(dim):
                    work.grad_pose[p, d] = work.grad_precision[p, d] = 0
            with when(0, t):
                sums = work.grad_pose, work.grad_precision
                for bundle in tile.bundles():
                    couplings, own = bundle.table(), work.grad_child.at(bundle.first)
                    bundle.load(kept.couplings[t - 1], couplings)
                    grad_logits = self._grad_couplings(
                        bundle, kept, work, t, couplings, own
                    )
                    bundle.add_upstream(grad_logits, done)
                    bundle.softmax_gradient(couplings, grad_logits)
                    bundle.save(grad_logits, work.grad_logits[t - 1])
                    bundle.gather(_add_pull, [grad_logits], sums, [kept.mean[t - 1]])
                    for row, parent, _ in bundle.parents():
                        for j in loop(bundle.count):
                            work.grad_prior[parent] += grad_logits[row, j]
                for p in loop(tile.parents):
                    for d in loop(dim):
                        work.grad_pose[p, d] *= 2 * kept.precision[t - 1, p, d]
                        work.grad_precision[p, d] *= -1

    def pull(
        self, bundle: Bundle, kept: Any, work: Any, grad_activation: Array
    ) -> None:
        rounds = self.algorithm.iterations
        # A round's Gaussians give the logits of the next.
        couplings, grad_logits = bundle.table(rounds), bundle.table(rounds)
        bundle.spread_evenly(couplings[0])
        for t in loop(rounds - 1):
            bundle.load(kept.couplings[t], couplings[t + 1])
            bundle.load(work.grad_logits[t], grad_logits[t])
        blocks.clear(grad_logits[rounds - 1], bundle.rows * bundle.sizes.bundle)
        for j in loop(bundle.count):
            grad_activation[j] = work.grad_child[bundle.first + j]
        self._grad_couplings(bundle, kept, work, 0, couplings[0], grad_activation)
        for row, parent, j, vote, sums in bundle.gradients():
            for t in loop(rounds):
                share = couplings[t, row, j] * bundle.activation[j]
                twice, pull = 2 * share, 2 * grad_logits[t, row, j]
                for d in sums:
                    slope = twice * work.grad_variance[t, parent, d]
                    slope = slope - pull * kept.precision[t, parent, d]
                    sums[d] += slope * (vote[d] - kept.mean[t, parent, d])
                    sums[d] += share * work.grad_mean[t, parent, d]
