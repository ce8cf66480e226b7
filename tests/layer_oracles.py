"""Each layer in NumPy, for one example. `read` gives a weight's value."""

import math

import numpy as np
from scipy.special import expit

from tests import oracles


def kind(layer):
    return type(layer).__name__


def relu(x):
    return np.maximum(x, 0)


def vote(transform, read, child, parent, pose, normalize=False):
    if kind(transform) == "ScaledCopies":
        return pose * read(transform.scale)[parent]
    child = 0 if transform.shared else child
    if kind(transform) == "ResidualTransform":
        hidden = pose @ read(transform.hidden_kernel)[child, :, parent]
        hidden = relu(hidden + read(transform.hidden_bias)[child, parent])
        if transform.shortcut_kernel is not None:
            pose = pose @ read(transform.shortcut_kernel)[child, :, parent]
        change = hidden @ read(transform.output_kernel)[child, parent]
        return pose + change + read(transform.output_bias)[child, parent]
    matrix = read(transform.kernel)[child, :, parent]
    if normalize:
        matrix = matrix / np.linalg.norm(matrix, "fro")
    return (pose.reshape(-1, len(matrix)) @ matrix).ravel()


def votes_of(routing, read, child, pose):
    normalize = kind(routing) == "AgglomerativeRouting"
    return [
        vote(routing.transform_layer, read, child, parent, pose, normalize)
        for parent in range(routing.num_capsules)
    ]


def at_first_step(value):
    return value if isinstance(value, float) else value.initial_learning_rate


def route(layer, read, votes, a, links=None, positions=1):
    weighted = votes * a[:, None]
    if kind(layer) == "SpectralCapsule":
        pose, ratio = oracles.spectral(weighted)
        threshold = np.tile(read(layer.threshold), positions)
        return pose, expit(at_first_step(layer.eta) * (ratio - threshold))
    if kind(layer) == "MeanRouting":
        return weighted.sum(axis=1), expit(weighted.sum(axis=(1, 2)))
    if kind(layer) == "EMRouting":
        betas = (np.tile(read(b), positions) for b in (layer.beta_u, layer.beta_a))
        lambdas = oracles.em_lambdas(layer.iterations, layer.inverse_temperature)
        results = oracles.em(
            votes, a, *betas, lambdas, layer.normalize_cost, links=links
        )
    elif kind(layer) == "DynamicRouting":
        results = oracles.dynamic(weighted, layer.iterations, layer.kl_weight, links)
    else:
        last = at_first_step(layer.temperature)
        temperatures = np.geomspace(last * layer.cooling, last, layer.iterations)
        results = oracles.agglomerative(weighted, temperatures, links, positions)
    return results[: 3 if layer.return_couplings else 2]


def dense(layer, read, pose, a):
    if pose.ndim == 2:
        pose = np.stack([votes_of(layer, read, i, u) for i, u in enumerate(pose)], 1)
    return route(layer, read, pose, a)


def transform(layer, read, pose, a):
    parents = range(layer.num_capsules)
    votes = [[vote(layer, read, i, j, u) for i, u in enumerate(pose)] for j in parents]
    return np.array(votes), a


def windows_of(layer, grid):
    return oracles.windows(
        grid, layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
    )


def convolution(layer, read, pose, a):
    """As one dense layer from the whole grid to the whole output grid."""
    routing, (*grid, types) = layer.routing, a.shape
    parents, dim = routing.num_capsules, routing.capsule_dim
    output_grid, windows = windows_of(layer, grid)
    votes = np.zeros((len(windows), parents, *a.shape, dim))
    links = np.zeros(votes.shape[:-1], bool)
    for number, window in enumerate(windows):
        for offset, position in enumerate(window):
            for type_ in range(types) if oracles.inside(position, grid) else ():
                child, slot = (*position, type_), offset * types + type_
                place = (number, slice(None), *child)
                votes[place] = votes_of(routing, read, slot, pose[child])
                links[place] = True
    votes, links = votes.reshape(-1, a.size, dim), links.reshape(-1, a.size)
    pose, a = route(routing, read, votes, a.ravel(), links, len(windows))
    return pose.reshape(*output_grid, parents, dim), a.reshape(*output_grid, parents)


def class_capsule(layer, read, pose, a):
    routing, votes = layer.routing, []
    is_matrix = kind(routing.transform_layer) == "MatrixTransform"
    side = math.isqrt(routing.capsule_dim)
    for *position, type_ in np.ndindex(a.shape):
        own = np.array(votes_of(routing, read, type_, pose[(*position, type_)]))
        for axis, index in enumerate(position if layer.coordinate_addition else ()):
            entry = axis * side + side - 1 if is_matrix else axis
            own[:, entry] += (index + 0.5) / a.shape[axis]
        votes.append(own)
    return route(routing, read, np.stack(votes, 1), a.ravel())


def primary(layer, read, x):
    def network(weights, n):
        shortcut, first, second, first_bias, second_bias = map(read, weights)
        hidden = relu(x @ first[:, n] + first_bias[n])
        return x @ shortcut[:, n] + hidden @ second[n] + second_bias[n]

    capsules = range(layer.num_capsules)
    return (
        np.array([network(layer.pose_weights, n) for n in capsules]),
        expit([network(layer.activation_weights, n)[0] for n in capsules]),
    )


def primary_convolution(layer, read, x):
    output_grid, windows = windows_of(layer, x.shape[:-1])
    kernel = read(layer.kernel).reshape(-1, *layer.kernel.shape[-2:])
    y = read(layer.bias) + [
        sum(
            x[position] @ kernel[offset]
            for offset, position in enumerate(window)
            if oracles.inside(position, x.shape[:-1])
        )
        for window in windows
    ]
    y = y.reshape(*output_grid, layer.num_capsules, -1)
    if layer.activation == "squash":
        return oracles.unit(y), oracles.norm(oracles.squash(y))
    return y[..., :-1], expit(y[..., -1])


def activation(layer, read, pose, a):
    return [np.log(a / (1 - a)) if layer.logits else a]


def pose(layer, read, pose, a):
    return [pose * a[..., None] if layer.weighted else pose]


def from_vectors(layer, read, vectors):
    return oracles.unit(vectors), oracles.norm(vectors)


def flatten(layer, read, pose, a):
    return pose.reshape(a.size, -1), a.ravel()


def select(layer, read, pose, a):
    return [(pose * (a * (a == a.max()))[:, None]).ravel()]


def unchanged(layer, read, *inputs):
    return inputs
