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


def _of_share(vote: Lanes, mean: Lanes, of_mean: Lanes, of_variance: Lanes) -> Lanes:
    deviation = vote - mean
    return deviation * (of_mean + of_variance * deviation)


def _add_pull(
    vote: Lanes, of_logit: Lanes, first: Variable, second: Variable, mean: Lanes
) -> None:
    deviation = vote - mean
    pull = of_logit * deviation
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
        """The rounds' gradients are as `_of_share` takes them: over the weight."""
        parents, dim = counts.parents, counts.dim
        rounds = self.algorithm.iterations
        return SimpleNamespace(
            **{name: new(parents, dim) for name in ("of_pose", "of_precision")},
            **{name: new(parents) for name in ("of_activation", "of_prior")},
            **{name: new(rounds, parents, dim) for name in ("of_mean", "of_variance")},
            of_weight=new(rounds, parents),
            of_logits=new(rounds - 1, counts.pairs),
            of_child=new(counts.children),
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
        self, tile: Tile, kept: Any, work: Any, t: Index, of_settings: Array
    ) -> None:
        """Makes a round's `of_mean`, `of_variance` and `of_weight`."""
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

    def _of_couplings(
        self,
        bundle: Bundle,
        kept: Any,
        work: Any,
        t: Whole,
        couplings: Array,
        sums: Array,
    ) -> Array:
        """Their gradient. It adds that of the children's activations to `sums`."""
        table, vectors = bundle.table(), (kept.mean, work.of_mean, work.of_variance)
        bundle.measure(table, _of_share, *(x[t] for x in vectors))
        for row, parent, _ in bundle.parents():
            for j in loop(bundle.count):
                of_share = table[row, j] + work.of_weight[t, parent]
                sums[j] += couplings[row, j] * of_share
                table[row, j] = of_share * bundle.activation[j]
        return table

    def backward(self, tile: Tile, kept: Any, work: Any, of_settings: Array) -> None:
        dim, last = tile.sizes.dim, self.algorithm.iterations - 1
        blocks.clear(work.of_precision, tile.parents * dim)
        blocks.clear(work.of_child, tile.counts.children)
        blocks.clear(work.of_prior, tile.parents)
        for done in loop(last + 1):
            t = last - done
            self.fit_gradient(tile, kept, work, t, of_settings)
            for p in loop(tile.parents):
                work.of_activation[p] = work.of_prior[p] = 0
                for d in loop(dim):
                    work.of_pose[p, d] = work.of_precision[p, d] = 0
            with when(0, t):
                sums = work.of_pose, work.of_precision
                for bundle in tile.bundles():
                    couplings, own = bundle.table(), work.of_child.at(bundle.first)
                    bundle.load(kept.couplings[t - 1], couplings)
                    of_logits = self._of_couplings(
                        bundle, kept, work, t, couplings, own
                    )
                    bundle.add_upstream(of_logits, done)
                    bundle.softmax_gradient(couplings, of_logits)
                    bundle.save(of_logits, work.of_logits[t - 1])
                    bundle.gather(_add_pull, [of_logits], sums, [kept.mean[t - 1]])
                    for row, parent, _ in bundle.parents():
                        for j in loop(bundle.count):
                            work.of_prior[parent] += of_logits[row, j]
                for p in loop(tile.parents):
                    for d in loop(dim):
                        work.of_pose[p, d] *= 2 * kept.precision[t - 1, p, d]
                        work.of_precision[p, d] *= -1

    def pull(self, bundle: Bundle, kept: Any, work: Any, of_activation: Array) -> None:
        rounds = self.algorithm.iterations
        # A round's Gaussians give the logits of the next.
        couplings, of_logits = bundle.table(rounds), bundle.table(rounds)
        bundle.spread_evenly(couplings[0])
        for t in loop(rounds - 1):
            bundle.load(kept.couplings[t], couplings[t + 1])
            bundle.load(work.of_logits[t], of_logits[t])
        blocks.clear(of_logits[rounds - 1], bundle.rows * bundle.sizes.bundle)
        for j in loop(bundle.count):
            of_activation[j] = work.of_child[bundle.first + j]
        self._of_couplings(bundle, kept, work, 0, couplings[0], of_activation)
        for row, parent, j, vote, sums in bundle.gradients():
            for t in loop(rounds):
                share = couplings[t, row, j] * bundle.activation[j]
                twice, pull = 2 * share, 2 * of_logits[t, row, j]
                for d in sums:
                    slope = twice * work.of_variance[t, parent, d]
                    slope = slope - pull * kept.precision[t, parent, d]
                    sums[d] += slope * (vote[d] - kept.mean[t, parent, d])
                    sums[d] += share * work.of_mean[t, parent, d]
