"""The fused path of EM routing. Its settings are `beta_u` and `beta_a`."""

from types import SimpleNamespace
from typing import Any

from keras_caps.ops.em.reference import EPSILON
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import log, log_sigmoid, sigmoid
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.lanes import (
    Arena,
    Array,
    Index,
    Lanes,
    Variable,
    Whole,
    constants,
    lanes,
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


class EMKernels(Kernels):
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
            **{name: new(rounds, parents) for name in ("weight", "log_sigma", "prior")},
        )

    def work(self, new: Arena, counts: Counts) -> Any:
        """The rounds' gradients are as `_of_share` takes them: over the weight."""
        parents, dim = counts.parents, counts.dim
        rounds = self.algorithm.iterations
        return SimpleNamespace(
            **{name: new(parents, dim) for name in ("of_pose", "of_precision")},
            **{
                name: new(parents)
                for name in ("of_activation", "of_prior", "of_divisor")
            },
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

    def _logit(self, tile: Tile, kept: Any, t: Index, p: Index) -> tuple[Lanes, ...]:
        """The activation's logit; lambda; the cost of a unit of data; its divisor."""
        dim, sharpness = tile.sizes.dim, constants(self.algorithm.lambdas)[t]
        unit = dim * tile.of_parent(tile.given.setting0, p) + kept.log_sigma[t, p]
        normalize = self.algorithm.normalize_cost
        divisor = dim * (1 + kept.weight[0, p]) if normalize else lanes(1)
        cost = kept.weight[t, p] * unit / divisor
        offset = tile.of_parent(tile.given.setting1, p)
        return sharpness * (offset - cost), sharpness, unit, divisor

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
            for p in loop(tile.parents):
                inverse, logs = 1 / (weights[p] + EPSILON), Variable()
                for d in loop(dim):
                    shift = mean[p, d] * (EPSILON * inverse)
                    scatter = variance[p, d] + weights[p] * shift * shift
                    mean[p, d] *= weights[p] * inverse
                    variance[p, d] = maximum(scatter, 0) * inverse
                    floored = variance[p, d] + self.algorithm.variance_floor
                    kept.precision[t, p, d] = 0.5 / floored
                    logs += log(floored)
                kept.log_sigma[t, p] = 0.5 * logs
                logit = self._logit(tile, kept, t, p)[0]
                kept.prior[t, p] = log_sigmoid(logit) - 0.5 * logs
                kept.activation[p] = sigmoid(logit)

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

    def _m_step_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, p: Index, of_settings: Array
    ) -> None:
        dim, parents, weight = tile.sizes.dim, tile.sizes.parents, kept.weight[t, p]
        logit, sharpness, unit, divisor = self._logit(tile, kept, t, p)
        upstream = work.of_prior[p] + work.of_activation[p] * sigmoid(logit)
        of_offset = upstream * sigmoid(-logit) * sharpness
        of_cost = -of_offset / divisor
        of_settings[p % parents] += of_cost * weight * dim
        of_settings[p % parents + parents] += of_offset
        of_log_sigma = of_cost * weight - work.of_prior[p]
        of_weight, inverse = Variable(of_cost * unit), 1 / (weight + EPSILON)
        if self.algorithm.normalize_cost:
            work.of_divisor[p] -= of_cost * weight * unit / divisor
            with when(t, 1):
                of_weight += work.of_divisor[p] * dim
        for d in loop(dim):
            precision = kept.precision[t, p, d]
            of_variance = precision * (
                of_log_sigma - 2 * precision * work.of_precision[p, d]
            )
            work.of_variance[t, p, d] = of_variance = of_variance * inverse
            leak = 2 * EPSILON * of_variance * kept.mean[t, p, d]
            work.of_mean[t, p, d] = (work.of_pose[p, d] - leak) * inverse
            of_weight += -of_variance * kept.variance[t, p, d]
        work.of_weight[t, p] = of_weight

    def backward(self, tile: Tile, kept: Any, work: Any, of_settings: Array) -> None:
        dim, last = tile.sizes.dim, self.algorithm.iterations - 1
        blocks.clear(work.of_precision, tile.parents * dim)
        blocks.clear(work.of_child, tile.counts.children)
        for array in work.of_prior, work.of_divisor:
            blocks.clear(array, tile.parents)
        for done in loop(last + 1):
            t = last - done
            for p in loop(tile.parents):
                self._m_step_gradient(tile, kept, work, t, p, of_settings)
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
