"""The portable path of spectral routing, with its gradients by hand."""

from keras import ops

from keras_caps.backend import Tensor, Tensors, upstream_of
from keras_caps.ops.spectral import top_eigenpair
from keras_caps.ops.spectral.reference import oriented, shares
from keras_caps.ops.spectral.top_eigenpair import (
    Eigenpair,
    dot,
    inverse,
    normalized,
    orthogonal,
)
from keras_caps.ops.vectors import einsum, matmul
from keras_caps.ops.votes import GivenVotes, Routed, StreamedVotes, Votes


def _oriented(pair: Eigenpair, total: Tensor) -> tuple[Eigenpair, Tensor]:
    """Points the vector along `total`, the sum of the votes. Adds `[vector, share]`."""
    vector = oriented(pair.vector, total, pair.scale)
    return pair._replace(vector=vector), ops.concatenate([vector, pair.share], axis=-1)


def _split(packed: Tensor) -> Tensors:
    return packed[..., :-1], packed[..., -1:]


def _gram(votes: Tensor) -> Tensor:
    return einsum("...ni,...nj->...ij", votes, votes)


def _of_matrices(votes: Tensor, solver: str) -> Tensor:
    """For votes `[..., children, dim]`."""

    @ops.custom_gradient
    def solve(votes: Tensor) -> tuple:
        if solver == "svd":
            pair = top_eigenpair.by_svd(votes)
        else:
            pair = top_eigenpair.by_squaring(_gram(votes))
        pair, packed = _oriented(pair, ops.sum(votes, axis=-2))

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
            of_gram = pair.gram_gradient(*_split(upstream_of(args, upstream)))
            return matmul(votes, of_gram + ops.swapaxes(of_gram, -1, -2))

        return packed, gradient

    return solve(votes)


@ops.custom_gradient
def _of_gram(gram: Tensor, total: Tensor) -> tuple:
    """For votes that are streamed, and so known only by their sums."""
    pair, packed = _oriented(top_eigenpair.by_squaring(gram), total)

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensors:
        of_gram = pair.gram_gradient(*_split(upstream_of(args, upstream)))
        return of_gram, ops.zeros_like(total)

    return packed, gradient


def _as_matrices(weighted: Tensor) -> Tensor:
    return ops.transpose(weighted, (1, 3, 0, 2))  # [parents, batch, children, dim]


def _total(weighted: Tensor) -> Tensor:
    return ops.swapaxes(ops.sum(weighted, axis=0), 1, 2)  # [parents, batch, dim]


def _gram_and_total(values: Tensor, activation: Tensor) -> Tensors:
    weighted = values * activation[:, None, None]
    return _gram(_as_matrices(weighted)), _total(ops.stop_gradient(weighted))


def _over_dim(x: Tensor) -> Tensor:
    return ops.swapaxes(x, 1, 2)  # [parents, batch, dim] to [parents, dim, batch]


def _over_children(x: Tensor) -> Tensor:
    """`[parents, batch, children]` to `[children, parents, 1, batch]`."""
    return ops.transpose(x, (2, 0, 1))[:, :, None]


@ops.custom_gradient
def _of_held(values: Tensor, activation: Tensor) -> tuple:
    """For votes `[children, parents, dim, batch]`, whose gradient is made in place.

    It is two outer products and a multiple of the votes, so it needs no transpose.
    """
    weighted = values * activation[:, None, None]
    children, _, dim, _ = values.shape

    matrices = _as_matrices(weighted)

    def along(x: Tensor) -> Tensor:
        return einsum("pbnd,pbd->pbn", matrices, x)

    def mixed(u: Tensor) -> Tensor:
        return einsum("pbnd,pbn->pbd", matrices, u)

    # Either Gram matrix gives the answer, and the smaller is the faster.
    few_children = isinstance(children, int) and children < dim
    if few_children:
        gram = einsum("pbni,pbmi->pbnm", matrices, matrices)
        own = top_eigenpair.by_squaring(gram)
        unscaled = mixed(own.vector)
        pair = own._replace(vector=normalized(unscaled))
    else:
        pair = top_eigenpair.by_squaring(_gram(matrices))
    pair, packed = _oriented(pair, _total(weighted))
    vector, share, scale = pair[:3]

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensors:
        of_vector, of_share = _split(upstream_of(args, upstream))
        if few_children:
            of_vector = orthogonal(of_vector, vector)
            along_turn = own.turn(along(of_vector))
            turn = (of_vector + mixed(along_turn) * scale) * inverse(share)
            along_vector = own.vector * dot(unscaled, vector)
        else:
            turn = pair.turn(of_vector)
            along_turn, along_vector = along(turn), along(vector)
        shrink = 2 * of_share * share * scale
        of_weighted = (
            _over_children(scale * (along_turn + 2 * of_share * along_vector))
            * _over_dim(vector)
            + _over_children(along_vector) * _over_dim(scale * turn)
            - values * (activation[:, None, None] * _over_dim(shrink))
        )
        of_activation = ops.sum(of_weighted * values, axis=(1, 2))
        return of_weighted * activation[:, None, None], of_activation

    return packed, gradient


def route(votes: Votes, solver: str) -> Routed:
    if isinstance(votes, GivenVotes):
        activation = ops.expand_dims(ops.expand_dims(votes.given_activation, 1), -1)
        packed = ops.swapaxes(_of_matrices(votes.given * activation, solver), 0, 1)
    elif solver == "svd":
        weighted = votes.values() * votes.activation[:, None, None]
        packed = _of_matrices(_as_matrices(weighted), solver)
    elif isinstance(votes, StreamedVotes):
        grams, totals = votes.summarise(_gram_and_total)
        packed = _of_gram(ops.sum(grams, axis=0), ops.sum(totals, axis=0))
    else:
        packed = _of_held(votes.values(), votes.activation)
    pose = ops.swapaxes(packed[..., :-1], 1, 2)

    def couplings() -> Tensor:
        along_pose = ops.sum(votes.values() * pose, axis=2) * votes.activation[:, None]
        return ops.swapaxes(shares(along_pose, 0), 0, 1)

    return Routed(pose, packed[..., -1], couplings)
