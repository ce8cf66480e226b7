"""The grouping score, and two ways of grouping that learn nothing."""

import numpy as np
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score


def grouping_scores(true_groups: np.ndarray, found_groups: np.ndarray) -> np.ndarray:
    """Each image's adjusted mutual information, in the convention of the papers.

    Only pixels of exactly one shape count, and the larger of the two entropies
    normalises. scikit-learn's default, their mean, gives higher numbers.

    Args:
        true_groups: `[images, rows, columns]`, with 0 for background and overlap.
        found_groups: The group found for each pixel, in the same shape.

    Example:

    >>> from keras_caps.experiments import grouping_scores
    >>> grouping_scores(np.array([[[1, 1, 0, 2, 2]]]), np.array([[[3, 3, 1, 0, 0]]]))
    array([1.])
    """
    if true_groups.shape != found_groups.shape:
        raise ValueError(
            "Expected one found group for each pixel. Received: true_groups.shape="
            f"{true_groups.shape}, found_groups.shape={found_groups.shape}"
        )
    return np.array(
        [
            adjusted_mutual_info_score(
                true[true > 0], found[true > 0], average_method="max"
            )
            for true, found in zip(true_groups, found_groups, strict=True)
        ]
    )


def connected_components(image: np.ndarray) -> np.ndarray:
    return ndimage.label(image)[0]


def k_means(image: np.ndarray, clusters: int = 3) -> np.ndarray:
    """Clusters the coordinates of the lit pixels. It is told the number of shapes."""
    groups = np.zeros(image.shape, int)
    clustering = KMeans(clusters, n_init=3, random_state=0)
    groups[image > 0] = clustering.fit_predict(np.argwhere(image))
    return groups
