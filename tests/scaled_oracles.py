"""In NumPy, what the default routings do before and after their papers' algorithms."""

import numpy as np
from scipy.special import expit, logit

VOTE_SCALE = {"SpectralCapsule": 0.15, "EMRouting": 0.3, "VariationalRouting": 0.1}
# The longest sum and the longest vote of the routings that sum their votes.
SUMMING = {
    "DynamicRouting": (0.7, 1.5),
    "InterestRouting": (0.7, 1.5),
    "SelfAttentionRouting": (0.3, 0.6),
}


def usual_length(layer, reach):
    longest_sum, longest_vote = SUMMING[type(layer).__name__]
    return min(longest_sum, longest_vote * reach / layer.num_capsules)


def children(layer, pose, a, in_window=None, on_grid=False, adds=False):
    """The scaled poses, or votes, and activations, and `(count, reach, log size)`."""
    if layer.as_published:
        return pose, a, None
    kind, is_votes = type(layer).__name__, layer.transform_layer is None
    typical = np.sum(a**2) / np.sum(a)
    a = a / typical
    energy = np.mean(pose**2, axis=(0, 2) if is_votes else -1)
    size = np.sqrt(np.average(energy, weights=a**2))
    weighted, count = pose / size * a[..., None], in_window or a.sum()

    if in_window:
        together = count**1.5 * layer.share_transform
    elif is_votes:
        together = np.mean(weighted.sum(axis=1) ** 2)
    else:
        rows = 1 if layer.share_transform else a.shape[-1]
        sums = weighted.reshape(-1, rows, pose.shape[-1]).sum(axis=0)
        together = np.mean(sums**2, axis=-1).sum() * (on_grid or layer.share_transform)
    reach = np.sqrt(max(count, together) + adds * count**2 / 4)

    if kind in SUMMING:
        even_sum = reach * np.sqrt(layer.capsule_dim) / layer.num_capsules
        a = a * usual_length(layer, reach) / even_sum
    elif kind in ("EMRouting", "VariationalRouting"):
        a = a * 4 * layer.num_capsules / count
    scale = VOTE_SCALE.get(kind, 1)
    made_by = type(layer.transform_layer).__name__
    is_linear = made_by in ("LinearTransform", "MatrixTransform")
    if is_linear and kind != "AgglomerativeRouting":
        scale /= 0.3
    return pose * scale / size, a, (count, reach, np.log(size * typical))


def own_logit(layer, read, measure, count, reach):
    kind, parents, dim = type(layer).__name__, layer.num_capsules, layer.capsule_dim
    if kind == "SelfAttentionRouting":
        return 2 * np.log(-np.log1p(-measure) / usual_length(layer, reach))
    if kind in SUMMING:
        return logit(np.maximum(measure, 1e-12)) - 2 * np.log(
            usual_length(layer, reach)
        )
    if kind == "AgglomerativeRouting":
        length = measure / (1 - measure.max())
        return 2 * np.log(length / (reach / parents + length.mean())) + 0.5
    if kind == "SpectralCapsule":
        chance = min(1, 0.6 * (count**-0.5 + dim**-0.5) ** 2)
        unshared = (1 - chance) * (1 - min(1, (reach**2 - count) / count**2))
        if type(layer.transform_layer).__name__ == "ResidualTransform":
            unshared *= 0.6
        threshold = read(layer.threshold) - 0.25 + (1 - unshared)
        return (layer.eta or 5) * (measure - threshold)
    if kind == "SelfRouting":
        return np.log(measure * parents)
    if kind == "VariationalRouting":
        return measure * parents / dim + 0.5
    return logit(measure)


def parents(layer, read, sizes, pose, measure, *couplings):
    if layer.as_published or not getattr(layer, "use_head", True):
        return pose, measure, *couplings
    count, reach, log_size = sizes
    z, size = own_logit(layer, read, measure, count, reach), np.mean(pose**2, -1) ** 0.5
    if hasattr(layer, "readout"):
        z = z + np.sum(pose * read(layer.readout), -1) / np.where(size, size, 1)
    gain, bias, size_weight = 4 * read(layer.calibration)
    a = expit((1 + gain) * z + bias + size_weight * log_size) * (size > 0)
    if getattr(layer, "adaptive", False):
        pose, a = np.where(size[:, None], pose, pose[0]), np.where(size, a, a[0])
    return pose, a, *couplings
