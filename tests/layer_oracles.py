"""Each layer in NumPy, for one example. `read` gives a weight's value.

`read.constant(x)` marks a value that no gradient goes through.
"""

import math

import numpy as np
from scipy.special import expit, softmax

from tests import oracles, scaled_oracles

# Even as published, in a convolution these route each window by itself.
WITHIN_WINDOWS = "SelfAttentionRouting", "SelfRouting", "InvertedAttentionRouting"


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
    is_tied = getattr(routing, "tie_parents", False)
    return [
        vote(
            routing.transform_layer,
            read,
            child,
            parent * (not is_tied),
            pose,
            normalize,
        )
        for parent in range(routing.num_capsules)
    ]


def at_first_step(value):
    return value if isinstance(value, float) else value.initial_learning_rate


def in_turn(weight, children):
    return np.array([weight[i % len(weight)] for i in range(children)])


def batch_norm(norm, read, x, positions):
    mean, variance = (
        np.tile(read(w), positions) for w in (norm.moving_mean, norm.moving_variance)
    )
    return ((x.T - mean) / np.sqrt(variance + 1e-5)).T


def interest(layer, read, votes, a, links):
    logits, active = np.zeros(votes.shape[:2]), np.flatnonzero(a)
    if layer.tie_parents:
        logits[:, active] = in_turn(read(layer.first_logits), len(active)).T
    if layer.adaptive:
        logits[max(1, (1 + len(active)).bit_length() - 1) :] = -np.inf
    c = oracles.interest_couplings(votes, logits, layer.iterations, links)
    c = read.constant(c)
    v = oracles.squash(np.einsum("ji,jid->jd", c, votes))
    return oracles.unit(v), oracles.norm(v), c


def route(layer, read, votes, a, links=None, positions=1, poses=None):
    """The paper's algorithm. Unless it is as published, see `scaled_oracles`."""
    weighted = votes * a[:, None]
    if kind(layer) == "SpectralCapsule":
        pose, ratio = oracles.spectral(weighted)
        threshold = np.tile(read(layer.threshold), positions)
        if not layer.as_published:
            return pose, ratio
        return pose, expit(at_first_step(layer.eta or 10.0) * (ratio - threshold))
    if kind(layer) == "MeanRouting":
        return weighted.sum(axis=1), expit(weighted.sum(axis=(1, 2)))
    if kind(layer) == "EMRouting":
        betas = (np.tile(read(b), positions) for b in (layer.beta_u, layer.beta_a))
        lambdas = oracles.em_lambdas(layer.iterations, layer.inverse_temperature)
        floor = layer.variance_floor or (5e-4 if layer.as_published else 0.1)
        results = oracles.em(
            votes, a, *betas, lambdas, layer.normalize_cost, floor, links=links
        )
    elif kind(layer) == "DynamicRouting":
        results = oracles.dynamic(weighted, layer.iterations, layer.kl_weight, links)
    elif kind(layer) == "SelfAttentionRouting":
        bias = in_turn(read(layer.coupling_bias), len(a))
        results = oracles.self_attention(weighted, bias.T)
    elif kind(layer) == "SelfRouting":
        own = (in_turn(read(w), len(a)) for w in (layer.route_kernel, layer.route_bias))
        results = oracles.self_routing(votes, a, poses, *own)
    elif kind(layer) == "VariationalRouting":
        m, z, c = oracles.variational(votes, a, layer.iterations, links, positions)
        if layer.as_published:
            z = expit(batch_norm(layer.activation_norm, read, z, positions))
            m = batch_norm(layer.pose_norm, read, m, positions)
        results = m, z, c
    elif kind(layer) == "InvertedAttentionRouting":
        norm = read(layer.gamma), read(layer.beta)
        p, c = oracles.inverted_attention(
            weighted, *norm, layer.iterations, 1e-5 if layer.as_published else 0.3
        )
        results = p, np.ones(len(p)), c
        if layer.use_head:
            logit = p @ read(layer.head_kernel) + read(layer.head_bias)
            results = p, expit(logit.ravel()), c
    elif kind(layer) == "InterestRouting":
        results = interest(layer, read, weighted, a, links)
    else:
        last = at_first_step(layer.temperature or (0.1 if layer.as_published else 1.0))
        temperatures = np.geomspace(last * layer.cooling, last, layer.iterations)
        results = oracles.agglomerative(weighted, temperatures, links, positions)
    return results[: 3 if layer.return_couplings else 2]


def dense(layer, read, pose, a):
    pose, a, sizes = scaled_oracles.children(layer, pose, a)
    return routed(layer, read, pose, a, sizes)


def routed(layer, read, pose, a, sizes):
    """From children that are scaled already."""
    if pose.ndim == 3:
        results = route(layer, read, pose, a)
    else:
        votes = np.stack([votes_of(layer, read, i, u) for i, u in enumerate(pose)], 1)
        results = route(layer, read, votes, a, poses=pose)
    return scaled_oracles.parents(layer, read, sizes, *results)


def transform(layer, read, pose, a):
    parents = range(layer.num_capsules)
    votes = [[vote(layer, read, i, j, u) for i, u in enumerate(pose)] for j in parents]
    return np.array(votes), a


def windows_of(layer, grid):
    return oracles.windows(
        grid, layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
    )


def window_by_window(layer, read, pose, a):
    grid = a.shape[:-1]
    output_grid, windows = windows_of(layer, grid)

    def children(x, window):
        zero = np.zeros(x.shape[len(grid) :])
        return np.concatenate(
            [x[p] if oracles.inside(p, grid) else zero for p in window]
        )

    def as_window(window):
        # A causal window ends at its last position, and knows nothing beyond.
        seen = window[-1][0] + 1 if layer.padding == "causal" else None
        count = len(window) * a.shape[-1]
        _, _, sizes = scaled_oracles.children(
            layer.routing, pose[:seen], a[:seen], count
        )
        return routed(
            layer.routing, read, *(children(x, window) for x in scaled), sizes
        )

    def scaled_up_to(seen):
        count = len(windows[0]) * a.shape[-1]
        return scaled_oracles.children(layer.routing, pose[:seen], a[:seen], count)[:2]

    scaled = scaled_up_to(None)
    if layer.padding == "causal":
        steps = [scaled_up_to(step + 1) for step in range(len(a))]
        scaled = [np.array([step[k][-1] for step in steps]) for k in (0, 1)]
    parents = [np.array(x) for x in zip(*map(as_window, windows), strict=True)]
    return [x.reshape(*output_grid, *x.shape[1:]) for x in parents]


def convolution(layer, read, pose, a):
    """As one dense layer from the whole grid to the whole output grid."""
    if kind(layer.routing) in WITHIN_WINDOWS or not layer.routing.as_published:
        return window_by_window(layer, read, pose, a)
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
    adds = layer.coordinate_addition
    adds = routing.as_published if adds is None else adds
    pose, a, sizes = scaled_oracles.children(routing, pose, a, on_grid=True, adds=adds)
    for *position, type_ in np.ndindex(a.shape):
        own = np.array(votes_of(routing, read, type_, pose[(*position, type_)]))
        for axis, index in enumerate(position if adds else ()):
            entry = axis * side + side - 1 if is_matrix else axis
            own[:, entry] += (index + 0.5) / a.shape[axis]
        votes.append(own)
    poses = pose.reshape(a.size, -1)
    results = route(routing, read, np.stack(votes, 1), a.ravel(), poses=poses)
    return scaled_oracles.parents(routing, read, sizes, *results)


def primary(layer, read, x):
    def network(weights, n):
        shortcut, first, second, first_bias, second_bias = map(read, weights)
        hidden = relu(x @ first[:, n] + first_bias[n])
        return x @ shortcut[:, n] + hidden @ second[n] + second_bias[n]

    capsules = range(layer.num_capsules)
    poses = np.array([network(layer.pose_weights, n) for n in capsules])
    logits = np.array([network(layer.activation_weights, n)[0] for n in capsules])
    return poses, primary_activation(layer, poses, logits)


def primary_activation(layer, poses, logits):
    return expit(logits / (1 if layer.as_published else 1 + np.abs(poses).mean(-1)))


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
    return y[..., :-1], primary_activation(layer, y[..., :-1], y[..., -1])


def activation(layer, read, pose, a):
    return [np.log(a / (1 - a)) if layer.logits else a]


def pose(layer, read, pose, a):
    return [pose * a[..., None] if layer.weighted else pose]


def from_vectors(layer, read, vectors):
    lengths = {
        None: oracles.norm(vectors),
        "rational": oracles.norm(oracles.squash(vectors)),
        "exponential": -np.expm1(-oracles.norm(vectors)),
    }
    return oracles.unit(vectors), lengths[layer.squash]


def normalization(layer, read, pose, a):
    x = np.concatenate([pose, np.log(a / (1 - a))[..., None]], axis=-1)
    x = (x - read(layer.moving_mean)) / np.sqrt(read(layer.moving_variance) + 1e-5)
    x = x * read(layer.gamma) + read(layer.beta)
    return x[..., :-1] / math.sqrt(pose.shape[-1]), expit(x[..., -1])


def upsample(layer, read, pose, a):
    for axis, size in enumerate(layer.size):
        pose, a = pose.repeat(size, axis), a.repeat(size, axis)
    return pose, a


def with_second_input(layer, read, pose, a):
    """For `cases.SecondInput`."""
    if kind(layer.inner) == "LabelAwareAttention":
        interests = pose * a[:, None]
        return [softmax(layer.inner.sharpness * interests @ pose[0]) @ interests]
    other, b = pose**2, a**2 + 0.1
    if kind(layer.inner) == "CropCapsules":
        return pose[:-1], a[:-1]
    if kind(layer.inner) == "ConcatenateCapsules":
        return np.concatenate([pose, other], -2), np.concatenate([a, b], -1)
    total = pose * a[..., None] + other * b[..., None]
    return total / np.maximum(a, b)[..., None], np.maximum(a, b)


def stand_in(layer, read, vectors):
    if kind(layer) == "CapsuleLayer":
        votes = np.einsum("jide,ie->jid", read(layer.W), vectors)
        pose, length, *_ = oracles.dynamic(votes, layer.routings)
        return [pose * length[:, None]]
    kernels = in_turn(read(layer.W), len(vectors))
    votes = np.einsum("ie,iek->ik", vectors, kernels)
    votes = votes.reshape(len(vectors), layer.num_capsule, -1).swapaxes(0, 1)
    s = oracles.text_capsule(votes, layer.routings)
    squared = np.sum(s**2, axis=1, keepdims=True) + 1e-7
    if type(layer).__module__.endswith("kaggle"):
        return [s / np.sqrt(squared)]
    return [s * np.sqrt(squared) / (0.5 + squared)]


def flatten(layer, read, pose, a):
    return pose.reshape(a.size, -1), a.ravel()


def select(layer, read, pose, a):
    return [(pose * (a * (a == a.max()))[:, None]).ravel()]


def unchanged(layer, read, *inputs):
    return inputs


def head(layer, read, x):
    if x.ndim == 1:
        pose, a = primary(layer.primary, read, x)
    else:
        pose, a = x.reshape(-1, x.shape[-1]), np.ones(x[..., 0].size)
    return [dense(layer.routing_layer, read, pose, a)[1]]
