"""The papers' maths in float64 NumPy: one example at a time, and as printed.

Nothing here imports the library. Votes are `[parents, children, dim]`. `links` says
which children feed which parents, `[parents, children]`, so that a convolution is a
dense layer with most links absent.
"""

import itertools
import math

import numpy as np
from scipy.special import digamma, expit, log_expit, softmax, xlogy


def norm(x):
    return np.linalg.norm(x, axis=-1)


def unit(x):
    return x / np.maximum(norm(x), 1e-300)[..., None]


def squash(x):
    return (norm(x) ** 2 / (1 + norm(x) ** 2))[..., None] * unit(x)


def _couplings(logits, links):
    if links is None:
        return softmax(logits, axis=0)
    return softmax(np.where(links, logits, -1e300), axis=0) * links


def spectral(votes):
    poses, ratios = [], []
    for matrix in votes:
        _, s, rows = np.linalg.svd(matrix, full_matrices=False)
        if s[0] == 0:
            poses.append(rows[0] * 0)
            ratios.append(0.0)
            continue
        poses.append(rows[0] * (-1 if rows[0] @ matrix.sum(0) < 0 else 1))
        ratios.append(s[0] ** 2 / np.sum(s**2))
    return np.array(poses), np.array(ratios)


def dynamic(votes, iterations=3, kl_weight=1.0, links=None):
    """Algorithm 1 and Equation 1 of Wang and Liu."""
    b = np.zeros(votes.shape[:2])
    old, objective = _couplings(b, links), []
    for _ in range(iterations):
        c = _couplings(b, links)
        s_hat = np.einsum("ji,jid->jd", c, votes)
        s, w = unit(s_hat), norm(s_hat) ** 2 / (1 + norm(s_hat) ** 2)
        agreement = w[:, None] * np.einsum("jid,jd->ji", votes, s)
        b = b + agreement / kl_weight
        kl = np.sum(xlogy(c, c) - xlogy(c, old))
        objective.append(-np.sum(c * agreement) + kl_weight * kl)
        old = c
    return s, w, c, np.array(objective)


def agglomerative(votes, temperatures, links=None, rivals=1):
    """Algorithm 2 and Equation 2. The parents form `rivals` groups for the maximum."""
    s, objective = np.zeros_like(votes[:, 0]), []
    for alpha in temperatures:
        c = _couplings(np.einsum("jid,jd->ji", votes, s) / alpha, links)
        s_hat = np.einsum("ji,jid->jd", c, votes)
        s = unit(s_hat)
        agreement = np.einsum("ji,jid,jd->", c, votes, s)
        objective.append(-agreement + alpha * np.sum(xlogy(c, c)))
    length = norm(s_hat).reshape(rivals, -1)
    w = length / (1 + length.max(axis=1, keepdims=True))
    return s, w.ravel(), c, np.array(objective)


def em(votes, a, beta_u, beta_a, lambdas, normalize=True, floor=5e-4, links=None):
    """Procedure 1 of Hinton et al., with one lambda for each iteration."""
    dim = votes.shape[-1]
    new, divisor = _couplings(np.zeros(votes.shape[:2]), links), None
    for lam in lambdas:
        couplings = new
        r = couplings * a
        total = r.sum(axis=1)
        w = r / (total[:, None] + 1e-7)
        mean = np.einsum("ji,jid->jd", w, votes)
        squares = (votes - mean[:, None]) ** 2
        var = np.einsum("ji,jid->jd", w, squares) + floor
        cost = total * np.sum(np.reshape(beta_u, (-1, 1)) + 0.5 * np.log(var), axis=1)
        if divisor is None:
            divisor = dim * (1 + total) if normalize else 1.0
        z = lam * (beta_a - cost / divisor)
        terms = np.log(2 * np.pi * var)[:, None] + squares / var[:, None]
        new = _couplings(log_expit(z)[:, None] - 0.5 * terms.sum(axis=-1), links)
    return mean, expit(z), couplings


def em_lambdas(iterations, final=1.0):
    rise = 1 - 0.95 ** np.arange(1, iterations + 1)
    return final * rise / rise[-1]


def self_attention(votes, bias):
    """By the whole attention matrix, as Mazzia et al. print it."""
    attention = np.einsum("jid,jkd->jik", votes, votes) / math.sqrt(votes.shape[-1])
    c = softmax(attention.sum(axis=2), axis=0)
    s = np.einsum("ji,jid->jd", c + bias, votes)
    return unit(s), -np.expm1(-norm(s)), c


def self_routing(votes, a, poses, kernel, bias):
    logits = [u @ w + b for u, w, b in zip(poses, kernel, bias, strict=True)]
    c = softmax(np.transpose(logits), axis=0)
    r = c * a
    pose = np.einsum("ji,jid->jd", r, votes) / (r.sum(axis=1)[:, None] + 1e-7)
    return pose, r.sum(axis=1) / (a.sum() + 1e-7), c


def variational(votes, a, iterations, links=None, rivals=1):
    """The mean and the logit before their batch norm, for `rivals` mixtures."""
    dim = votes.shape[-1]
    new = _couplings(np.zeros(votes.shape[:2]), links)
    for _ in range(iterations):
        c = new
        r = c * a
        kappa, nu = 1 + r.sum(axis=1), dim + 1 + r.sum(axis=1)
        m = np.einsum("ji,jid->jd", r, votes) / kappa[:, None]
        squares = (votes - m[:, None]) ** 2
        psi = 1 + m**2 + np.einsum("ji,jid->jd", r, squares)
        alpha = kappa.reshape(rivals, -1)
        log_pi = (digamma(alpha) - digamma(alpha.sum(axis=1, keepdims=True))).ravel()
        log_det = sum(digamma((nu - h) / 2) for h in range(dim))
        log_det += dim * math.log(2) - np.log(psi).sum(axis=1)
        distance = nu[:, None] * (squares / psi[:, None]).sum(axis=2)
        own = log_pi + (log_det - dim / kappa) / 2
        new = _couplings(own[:, None] - distance / 2, links)
    entropy = (dim * math.log(2 * math.pi * math.e) - log_det) / 2
    return m, -np.exp(log_pi) * entropy, c


def inverted_attention(votes, gamma, beta, iterations, epsilon=1e-5):
    p = np.zeros_like(votes[:, 0])
    for _ in range(iterations):
        c = softmax(np.einsum("jid,jd->ji", votes, p) / math.sqrt(len(gamma)), axis=0)
        s = np.einsum("ji,jid->jd", c, votes)
        spread = np.sqrt(s.var(axis=1, keepdims=True) + epsilon)
        p = gamma * (s - s.mean(axis=1, keepdims=True)) / spread + beta
    return p, c


def interest_couplings(votes, logits, iterations, links=None):
    for _ in range(iterations):
        c = _couplings(logits, links)
        v = squash(np.einsum("ji,jid->jd", c, votes))
        logits = logits + np.einsum("jid,jd->ji", votes, v)
    return c


def text_capsule(votes, iterations):
    """The last sum of votes in Kaggle's and bojone's layers."""
    logits = np.zeros(votes.shape[:2])
    for _ in range(iterations):
        s = np.einsum("ji,jid->jd", softmax(logits, axis=0), votes)
        logits = np.einsum("jid,jd->ji", votes, unit(s))
    return s


def per_example(function, *arrays):
    """Applies `function` along the first axis, and stacks each of its results."""
    arrays = [np.asarray(x, np.float64) for x in arrays]
    results = [function(*example) for example in zip(*arrays, strict=True)]
    return [np.stack(parts) for parts in zip(*results, strict=True)]


def windows(grid, kernel_size, strides, dilation_rate, padding):
    """The output grid, and each window's positions, of which some may be outside."""
    axes = []
    for size, k, stride, d in zip(
        grid, kernel_size, strides, dilation_rate, strict=True
    ):
        reach = (k - 1) * d
        before = {"valid": 0, "same": reach // 2, "causal": reach}[padding]
        starts = range(0, size - reach if padding == "valid" else size, stride)
        axes.append([[at - before + i * d for i in range(k)] for at in starts])
    return tuple(map(len, axes)), [
        list(itertools.product(*window)) for window in itertools.product(*axes)
    ]


def inside(position, grid):
    return all(0 <= at < size for at, size in zip(position, grid, strict=True))


def margin_loss(labels, a, upper=0.9, lower=0.1, weight=0.5):
    return sum(
        max(0, upper - x) ** 2 if y else weight * max(0, x - lower) ** 2
        for y, x in zip(labels, a, strict=True)
        if y >= 0
    )


def spread_loss(labels, a, margin, multi_label=False):
    present = [x for y, x in zip(labels, a, strict=True) if y == 1]
    absent = [x for y, x in zip(labels, a, strict=True) if y == 0]
    if multi_label:
        present.append(0.5 + margin / 2)
        absent.append(0.5 - margin / 2)
    total = math.fsum(max(0, margin - (p - q)) ** 2 for p in present for q in absent)
    return total / len(present) if multi_label else total
