"""Out-of-distribution detection: whether a slide resembles a model's training tiles.

Only summary statistics of those tiles are stored.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

MAX_COMPONENT_COUNT = 64  # so few that they describe the cohort, and no single tile
THRESHOLD_Z = 2.58  # standard deviations above the median; 1 in-distribution slide in 200 exceeds it
MIN_MARGIN = np.log(1.2)  # a very uniform cohort must not make every other slide out-of-distribution
MAD_TO_SD = 1.4826
CHUNK_ROW_COUNT = 4096


@dataclass(frozen=True)
class OodDetector:
    """The principal subspace of the training tiles. A tile's distance is its reconstruction error.

    The field names are stored in head.safetensors.
    """

    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray  # the principal components: components × features
    limit: np.ndarray  # the threshold, one number: the largest distance of an in-distribution slide

    def __post_init__(self) -> None:
        shapes = (self.mean.shape, self.scale.shape, self.directions.shape[1:])
        if set(shapes) != {(self.mean.size,)} or self.limit.size != 1:
            raise ValueError("its out-of-distribution detector has arrays of inconsistent shapes")

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Return the log of each tile's RMS reconstruction error. A slide's distance is their mean."""
        distances = []
        for start in range(0, len(features), CHUNK_ROW_COUNT):
            chunk = features[start : start + CHUNK_ROW_COUNT, : len(self.mean)]
            residuals = (chunk - self.mean) / self.scale
            residuals -= residuals @ self.directions.T @ self.directions
            distances.append(np.log(np.square(residuals).mean(axis=1) + 1e-12) / 2)
        return np.concatenate(distances)

    def is_out_of_distribution(self, distance: ArrayLike) -> np.ndarray:
        """Return whether a slide's `distance`, or each of an array of them, exceeds the threshold."""
        return np.asarray(distance) > self.limit.item()

    def fit_threshold(self, distances: ArrayLike) -> Self:
        """Return a copy whose threshold accepts nearly all slides at `distances`. It is never lowered."""
        values = np.asarray(distances)
        median = np.median(values)
        robust_sd = MAD_TO_SD * np.median(np.abs(values - median))  # a few outliers must not raise it
        threshold = median + max(THRESHOLD_Z * robust_sd, MIN_MARGIN)
        return replace(self, limit=np.maximum(self.limit, threshold))


def fit_ood_subspace(standardized: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> OodDetector:
    """Return a detector for tiles whose features were `standardized` by `mean` and `scale`.

    Its threshold is -inf until `fit_threshold` sets it.
    """
    from sklearn.utils.extmath import randomized_svd

    component_count = max(1, min(MAX_COMPONENT_COUNT, len(standardized) // 10, len(mean) // 4))
    _, _, components = randomized_svd(standardized, component_count, n_iter=2, random_state=0)
    return OodDetector(
        mean=np.ascontiguousarray(mean, np.float32),
        scale=np.ascontiguousarray(scale, np.float32),
        directions=np.ascontiguousarray(components, np.float32),
        limit=np.array([-np.inf]),
    )
