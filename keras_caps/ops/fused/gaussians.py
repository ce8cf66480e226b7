"""The kernels of the routings that fit a Gaussian to each parent's votes."""

from types import SimpleNamespace
from typing import Any

from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.lanes import Arena, Array, Lanes, Variable, maximum, where
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.fused.wave import Wave


def _ratio(part: Lanes, whole: Lanes) -> Lanes:
    """`part / whole`, or 0 for a parent that has no weight."""
    return where(maximum(whole, -whole) < 1e-30, 0, part / whole)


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


def _add_moments(
    vote: Lanes, grad_logit: Lanes, first: Variable, second: Variable, mean: Lanes
) -> None:
    deviation = vote - mean
    weighted = grad_logit * deviation
    first += weighted
    second += weighted * deviation


class Gaussians(Kernels):
    """A vote's logit is `prior - sum(precision * (vote - mean)^2)`."""

    fewest_in_bundle = 8

    def fit(self, tile: Tile, t: Index) -> None:
        """Makes iteration `t`'s Gaussians, their `prior` and the `activation`.

        It finds the votes' `weight` and `mean`, and their scatter in `variance`.
        """
        raise NotImplementedError

    def fit_gradient(self, tile: Tile, t: Index) -> None:
        """Makes iteration `t`'s `grad.mean`, `grad.variance` and `grad.weight`.

        It finds the gradients of what `fit` made, with that of the mean in `grad.pose`.
        """
        raise NotImplementedError

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        count, parents, dim = self.sweeps, sizes.parents, sizes.dim
        mean = new(count, parents, dim)
        return SimpleNamespace(
            mean=mean,
            pose=mean and mean[count - 1],
            variance=new(count, parents, dim),
            precision=new(count, parents, dim),
            weight=new(count, parents),
            prior=new(count, parents),
            activation=new(parents),
            couplings=new(count - 1, steps, parents),  # from the second iteration on
        )

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        """`mean` and `variance` are divided by the weight, for `_grad_share`."""
        count, parents, dim = self.sweeps, sizes.parents, sizes.dim
        return SimpleNamespace(
            pose=new(parents, dim),
            precision=new(parents, dim),
            activation=new(parents),
            prior=new(parents),
            mean=new(count, parents, dim),
            variance=new(count, parents, dim),
            weight=new(count, parents),
            logits=new(count - 1, steps, parents),
            child_activation=new(steps),
        )

    def block_sums(self, new: Arena, sizes: Sizes) -> Any:
        """The moments of order 0, 1 and 2. Going forward, they are central ones."""
        vectors = sizes.parents, sizes.dim
        return SimpleNamespace(
            weight=new(sizes.parents), first=new(*vectors), second=new(*vectors)
        )

    def forward(self, wave: Wave) -> None:
        for t in loop(self.sweeps):

            def logits(bundle: Bundle) -> Array:
                saved = bundle.saved
                table = bundle.measure(
                    _distance, saved.mean[t - 1], saved.precision[t - 1]
                )
                for p, j in bundle.cells():
                    table[p, j] = saved.prior[t - 1, p] - table[p, j]
                return table

            for bundle, couplings in wave.coupled_sweep(t, logits):
                steps, spreads, sums = bundle.table(), bundle.table(), bundle.sums
                for p, j in bundle.cells():
                    share, weight = (
                        couplings[p, j] * bundle.activation[j],
                        sums.weight[p],
                    )
                    sums.weight[p] = new = weight + share
                    steps[p, j] = step = _ratio(share, new)
                    spreads[p, j] = step * weight
                bundle.gather(_add_vote, [steps, spreads], [sums.first, sums.second])
            for tile in wave.tiles():
                self._merge_blocks(tile, t)
                self.fit(tile, t)

    def _merge_blocks(self, tile: Tile, t: Index) -> None:
        """Makes the weight, mean and scatter of all votes from those of the blocks."""
        dim, saved = tile.sizes.dim, tile.saved
        weight, mean, scatter = saved.weight[t], saved.mean[t], saved.variance[t]
        tile.add_up(lambda sums: sums.weight, tile.parents, weight)
        for out in mean, scatter:
            blocks.clear(out, tile.parents * dim)
            for sums in tile.each_block():
                for p in loop(tile.parents):
                    own, share = sums.weight[p], _ratio(sums.weight[p], weight[p])
                    for d in range(dim):
                        if out is mean:
                            mean[p, d] += share * sums.first[p, d]
                        else:
                            shift = sums.first[p, d] - mean[p, d]
                            scatter[p, d] += own * shift * shift + sums.second[p, d]
            tile.add_slices(out, tile.parents * dim)

    def _grad_couplings(
        self, bundle: Bundle, t: Whole, couplings: Array, grad_activation: Array
    ) -> Array:
        """Gives the couplings' gradient, and adds to that of the activations."""
        grad = bundle.grad
        table = bundle.measure(
            _grad_share, bundle.saved.mean[t], grad.mean[t], grad.variance[t]
        )
        for j in loop(bundle.count):
            total = Variable()
            for p in loop(bundle.sizes.parents):
                grad_share = table[p, j] + grad.weight[t, p]
                total += couplings[p, j] * grad_share
                table[p, j] = grad_share * bundle.activation[j]
            grad_activation[j] += total
        return table

    def backward(self, wave: Wave) -> None:
        parents, dim, last = wave.sizes.parents, wave.sizes.dim, self.sweeps - 1
        for done in loop(last + 1):
            t = last - done
            for tile in wave.tiles():
                grad = tile.grad
                with when(done, 1):
                    blocks.clear(grad.precision, parents * dim)
                    blocks.clear(grad.prior, parents)
                    blocks.clear(grad.child_activation, wave.call.layout.steps)
                # An earlier iteration's Gaussians acted only through the next logits.
                with when(0, done):
                    blocks.clear(grad.activation, parents)
                    tile.add_up(lambda sums: sums.weight, parents, grad.prior)
                    tile.add_up(lambda sums: sums.first, parents * dim, grad.pose)
                    tile.add_up(lambda sums: sums.second, parents * dim, grad.precision)
                    for i in loop(parents * dim):
                        grad.pose.shaped()[i] *= 2 * tile.saved.precision[t].shaped()[i]
                        grad.precision.shaped()[i] *= -1
                self.fit_gradient(tile, t)

            def grad_couplings(bundle: Bundle, couplings: Array) -> Array:
                own = bundle.grad.child_activation.at(bundle.first)
                return self._grad_couplings(bundle, t, couplings, own)

            with when(0, t):
                for bundle, grad_logits in wave.coupled_sweep_back(t, grad_couplings):
                    sums, mean = bundle.sums, bundle.saved.mean[t - 1]
                    bundle.gather(
                        _add_moments, [grad_logits], [sums.first, sums.second], [mean]
                    )
                    for p, j in bundle.cells():
                        sums.weight[p] += grad_logits[p, j]

    def vote_gradients(self, bundle: Bundle, grad_activation: Array) -> None:
        saved, grad, count = bundle.saved, bundle.grad, self.sweeps
        # `grad_logits[t]` is of the logits that iteration `t`'s Gaussians gave.
        shares, grad_logits = bundle.table(count), bundle.table(count - 1)
        bundle.spread_evenly(shares[0])
        for j in loop(bundle.count):
            grad_activation[j] = grad.child_activation[bundle.first + j]
        self._grad_couplings(bundle, 0, shares[0], grad_activation)
        bundle.scale(shares[0], bundle.activation, shares[0])
        for t in loop(count - 1):
            bundle.scale(
                bundle.pairs(saved.couplings[t]), bundle.activation, shares[t + 1]
            )
            bundle.copy(bundle.pairs(grad.logits[t]), grad_logits[t])
        for p, j, vote, sums in bundle.gradients():

            def add(t: Whole, has_next: bool) -> None:
                share = shares[t, p, j]
                twice, pull = 2 * share, has_next and 2 * grad_logits[t, p, j]
                for d, total in sums.items():
                    slope = twice * grad.variance[t, p, d]
                    if has_next:
                        slope = slope - pull * saved.precision[t, p, d]
                    total += slope * (vote[d] - saved.mean[t, p, d])
                    total += share * grad.mean[t, p, d]

            for t in loop(count - 1):
                add(t, True)
            add(count - 1, False)
