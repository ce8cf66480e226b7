"""Divides a stay's prediction among its measurements, by sampled Shapley values."""

from collections.abc import Callable

import numpy as np

_BATCH = 128


def effects(
    predict: Callable[[np.ndarray], np.ndarray],
    series: np.ndarray,
    usual: np.ndarray,
    pairs: int,
    generator: np.random.Generator,
) -> tuple[np.ndarray, float]:
    """Each cell's effect, `[steps, variables]`, and the reference's prediction.

    In the reference, every measurement has its variable's `usual` value, or is absent
    where that is NaN. The real ones are put back in a random order, a variable at a
    time, and each is credited with the change that it brings. So the effects sum to
    the stay's prediction less the reference's, however few orders are drawn.

    Args:
        predict: From a batch of series to a number for each.
        series: `[steps, values + masks]`, as `TableStays` lays a stay out.
        usual: `[variables]`.
        pairs: How many orders to draw. Each is also taken backwards.
        generator: Draws them.
    """
    values, masks = np.split(series, 2, axis=1)
    row, variable = np.nonzero((masks > 0) & (values != usual))
    total = np.zeros(values.shape)
    for _ in range(pairs):
        turn = generator.permutation(len(usual))[variable]
        drawn = np.lexsort((generator.random(len(row)), turn))
        for order in drawn, drawn[::-1]:
            # From which of the growing versions on each cell is real.
            since = np.zeros(values.shape, int)
            since[row[order], variable[order]] = np.arange(1, len(order) + 1)
            found = [
                predict(_versions(series, usual, since, start))
                for start in range(0, len(order) + 1, _BATCH)
            ]
            path = np.concatenate(found, dtype=float)[: len(order) + 1]
            total[row[order], variable[order]] += np.diff(path)
    return total / (2 * pairs), float(path[0])


def _versions(
    series: np.ndarray, usual: np.ndarray, since: np.ndarray, start: int
) -> np.ndarray:
    """A batch of versions of the stay, with their values carried forward anew."""
    values, masks = np.split(series, 2, axis=1)
    is_real = since <= np.arange(start, start + _BATCH)[:, None, None]
    cells = np.where(is_real, values, usual)  # [batch, steps, variables]
    is_there = (masks > 0) & ~np.isnan(cells)
    carried = np.where(is_there, cells, np.float32(0))
    for step in range(1, len(series)):
        np.copyto(carried[:, step], carried[:, step - 1], where=~is_there[:, step])
    return np.concatenate([carried, is_there], axis=-1, dtype="float32")
