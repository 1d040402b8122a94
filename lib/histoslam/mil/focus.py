"""Detecting a tumor focus, which the mean over a large slide's tiles would dilute."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit, logit

from histoslam.mil.ood import MAD_TO_SD
from histoslam.mil.pooling import to_display_probabilities
from histoslam.mil.tiles import Tiles
from histoslam.preprocessing.tile_store import TileStore, has_store, open_store

# The cluster rule. Sizes are in tiles.
MIN_NEIGHBORHOOD_SIZE = 16
MAX_NEIGHBORHOOD_SIZE = 64
TUMOR_TILES_PER_NEIGHBOR = 10
MIN_CLUSTER_FRACTION = 0.75
# The outlier rule, for tumor that is dispersed, and for tiles without coordinates.
MIN_OUTLIER_TILES = 25
MIN_OUTLIER_FRACTION = 0.03
OUTLIER_Z = 3
OUTLIER_PROBABILITY_RANGE = (0.5, 0.99)


def get_tile_positions(store: TileStore) -> np.ndarray | None:
    """Return the grid row and column of each tile of `store`, or None if its tiles have no coordinates."""
    return np.column_stack(np.divmod(store.grid_indices, store.grid.columns)) if store.grid.side else None


def has_tumor_focus(outputs: np.ndarray, positions: np.ndarray | None) -> bool:
    """Return whether one slide's tiles include a cluster of tumor tiles, or many confident ones anywhere.

    `outputs` are those of a network of the target `tumor`, whose first class is tumor. `positions` are those
    of `get_tile_positions`.
    """
    tumor_probability = to_display_probabilities(outputs, ("tumor", "normal"))[:, 0]
    if _count_outliers(tumor_probability) >= max(MIN_OUTLIER_TILES, MIN_OUTLIER_FRACTION * len(outputs)):
        return True
    return _has_cluster(tumor_probability > 0.5, positions)


def _count_outliers(tumor_probability: np.ndarray) -> int:
    """Return how many tiles are called tumor and lie beyond the noise of the slide's log odds.

    A fixed cutoff would count the tail of an overconfident model's false positives.
    """
    log_odds = logit(tumor_probability.clip(1e-6, 1 - 1e-6))
    median = np.median(log_odds)
    robust_sd = MAD_TO_SD * np.median(np.abs(log_odds - median))
    cutoff = np.clip(expit(median + OUTLIER_Z * robust_sd), *OUTLIER_PROBABILITY_RANGE)
    return int((tumor_probability > cutoff).sum())


def _has_cluster(is_tumor: np.ndarray, positions: np.ndarray | None) -> bool:
    """Return whether the nearest neighbors of some tumor tile are mostly tumor.

    The neighborhood grows with the count of tumor tiles, since many false positives form clusters by chance.
    """
    if positions is None or len(is_tumor) < MIN_NEIGHBORHOOD_SIZE or not is_tumor.any():
        return False
    size = np.clip(is_tumor.sum() // TUMOR_TILES_PER_NEIGHBOR, MIN_NEIGHBORHOOD_SIZE, MAX_NEIGHBORHOOD_SIZE)
    _, neighbors = KDTree(positions).query(positions[is_tumor], size)
    return bool(is_tumor[neighbors].mean(axis=1).max() >= MIN_CLUSTER_FRACTION)


def detect_tumor_foci(outputs: np.ndarray, tiles: Tiles, slide_rows: Iterable[np.ndarray]) -> list[bool]:
    """Return `has_tumor_focus` for each slide. `slide_rows` index both `outputs` and `tiles`."""
    return [
        len(rows) >= MIN_NEIGHBORHOOD_SIZE and has_tumor_focus(outputs[rows], _read_positions(tiles, rows))
        for rows in slide_rows
    ]


def _read_positions(tiles: Tiles, rows: np.ndarray) -> np.ndarray | None:
    """Return the positions of these `rows` of `tiles`, or None unless one store gives all of them."""
    table = tiles.table.iloc[rows]
    cache = tiles.source.cache
    if cache is None:
        return None
    path = cache.get_store_path(table.store.iloc[0])
    if table.store.nunique() > 1 or not has_store(path):
        return None
    positions = get_tile_positions(open_store(path))
    return None if positions is None else positions[table.tile.to_numpy()]
