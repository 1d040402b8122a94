"""The grid of a slide's tiles, and the order in which it is sampled."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd

from histoslam.exceptions import InputError

OVERVIEW_PX = 1400  # the target length of an overview image's longer side
MAX_GRID_POSITION_COUNT = 1_000_000  # with tiles of 256 µm, about 17 times the area of a 75 × 50 mm slide


@dataclass(frozen=True)
class Grid:
    """The tile positions of a slide. Grid indices are row-major, and lengths are in level-0 pixels.

    The field names are stored in each tile store's index.json. Raises `InputError` for more than
    `MAX_GRID_POSITION_COUNT` positions.
    """

    columns: int
    rows: int
    side: int = 0  # the tile size; 0 for tiles without coordinates, whose grid is only a contact sheet
    left: int = 0
    top: int = 0
    mpp: float | None = None

    def __post_init__(self) -> None:
        if self.columns * self.rows > MAX_GRID_POSITION_COUNT:
            raise InputError(
                f"{self.columns} × {self.rows} tiles is over the limit of "
                f"{MAX_GRID_POSITION_COUNT:,} per slide"
            )

    @property
    def overview_tile_px(self) -> int:
        """Return the size of one tile in the overview image."""
        return int(np.clip(OVERVIEW_PX // max(self.columns, self.rows), 2, 96))

    def get_corners(self, grid_indices: np.ndarray) -> np.ndarray:
        """Return x and y of the top left corner of each tile at `grid_indices`."""
        rows, columns = np.divmod(grid_indices, self.columns)
        return np.stack([self.left + columns * self.side, self.top + rows * self.side], axis=-1)

    def get_overview_slices(self, grid_index: int) -> tuple[slice, slice]:
        """Return the rows and columns of the overview image that show the tile at `grid_index`."""
        row, column = divmod(grid_index, self.columns)
        size_px = self.overview_tile_px
        return slice(row * size_px, (row + 1) * size_px), slice(column * size_px, (column + 1) * size_px)

    def extract_overview_pixels(
        self, grid_indices: np.ndarray, overview: np.ndarray, max_tile_px: int
    ) -> np.ndarray:
        """Return the `overview` pixels × RGB at `grid_indices`, with tiles of at most `max_tile_px`."""
        size_px = min(self.overview_tile_px, max_tile_px)
        resized = cv2.resize(
            overview, (self.columns * size_px, self.rows * size_px), interpolation=cv2.INTER_AREA
        )
        tiles = resized.reshape(self.rows, size_px, self.columns, size_px, 3)
        rows, columns = np.divmod(grid_indices, self.columns)
        return tiles[rows, :, columns].reshape(-1, 3)

    def make_blank_overview(self) -> np.ndarray:
        """Return a white RGB image of the overview's size."""
        return np.full(
            (self.rows * self.overview_tile_px, self.columns * self.overview_tile_px, 3), 255, np.uint8
        )


def make_contact_sheet_grid(tile_count: int) -> tuple[Grid, np.ndarray]:
    """Return a nearly square grid for `tile_count` tiles without coordinates, and their grid indices."""
    column_count = math.ceil(math.sqrt(tile_count))
    return Grid(column_count, math.ceil(tile_count / column_count)), np.arange(tile_count)


def sample_stratified_order(grid: Grid, grid_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random permutation of `grid_indices` in which every prefix is spatially stratified.

    The first two tiles come from different halves of the tissue, the first four from different quarters,
    and so on. Every tile has the same probability of being in a prefix.
    """
    curve = grid_indices[np.argsort(_compute_morton_codes(grid, grid_indices))]
    # Bisect the curve recursively. Each bit of a draw's index, flipped at random, selects one half.
    level_count = max(len(curve) - 1, 0).bit_length()
    stratum_count = 2**level_count
    draw_indices = np.arange(stratum_count)
    strata = np.zeros(stratum_count, int)
    for level in range(level_count):
        bits = (draw_indices >> level) & 1
        flips = rng.integers(2, size=2**level)[strata]
        strata = 2 * strata + (bits ^ flips)
    positions = ((strata + rng.random()) * len(curve) / stratum_count).astype(int)
    return curve[pd.unique(positions)[: len(curve)]]


def _compute_morton_codes(grid: Grid, grid_indices: np.ndarray) -> np.ndarray:
    """Return each tile's position on the Z-order curve, along which neighbors mostly stay close."""
    rows, columns = np.divmod(grid_indices, grid.columns)
    codes = np.zeros_like(grid_indices)
    for bit in range(max(grid.rows, grid.columns).bit_length()):
        codes |= ((rows >> bit) & 1) << (2 * bit + 1)
        codes |= ((columns >> bit) & 1) << (2 * bit)
    return codes
