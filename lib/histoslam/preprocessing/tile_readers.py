"""Reading a slide or its precut tiles as a grid, and checking its background color and stain."""

import io
from dataclasses import replace
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import Image

from histoslam.cohort.reasons import ReasonCode
from histoslam.config.schema import Tiling
from histoslam.exceptions import InputError
from histoslam.preprocessing.qc import compute_white_mask
from histoslam.utils.image import resize_if_larger, resize_square
from histoslam.wsi.filenames import TILE_COORDINATE_PATTERN
from histoslam.wsi.grid import MAX_GRID_POSITION_COUNT, Grid, make_contact_sheet_grid
from histoslam.wsi.reader import Pyramid, UnreadableTileError, to_rgb_on_white

MAX_TILE_PX = 4096  # of a precut tile
MIN_ADJACENT_PAIR_COUNT = 3
WHITE_BACKGROUND_LEVEL = 243
MIN_BACKGROUND_LEVEL = 140
# Orthogonal to the optical densities of DAB and hematoxylin (Ruifrok and Johnston 2001). Mixtures of those
# two stains have no component along it, and eosin does.
EOSIN_AXIS = np.cross([0.27, 0.57, 0.78], [0.65, 0.70, 0.29])
EOSIN_AXIS /= np.linalg.norm(EOSIN_AXIS)
MIN_EOSIN_SCORE = 0.06  # a quarter of the typical value for H&E
MIN_BROWN_FRACTION = 0.02
NORMALIZATION_HINT = "To use it as it is, set tiling.normalize = false"
GRAYSCALE_ERROR = f"not H&E: the slide is gray. {NORMALIZATION_HINT}"
BROWN_STAIN_ERROR = (
    f"not H&E: it is brown and shows no eosin, as in immunohistochemistry. {NORMALIZATION_HINT}"
)
NO_EOSIN_ERROR = f"not H&E: it shows no eosin, as in negative immunohistochemistry. {NORMALIZATION_HINT}"


class SlideReader:
    """Reads the tiles of a slide file.

    `mpp` overrides the header's resolution, and `fallback_mpp` applies if the header has none. With
    `detect_tint`, `background_color` is the color of a tinted background. `grid_indices` lists the tiles
    that may hold tissue. Raises `InputError` if the slide is unreadable, or smaller than one tile.
    """

    def __init__(
        self,
        path: Path,
        tiling: Tiling,
        mpp: float | None,
        fallback_mpp: float | None,
        detect_tint: bool = True,
    ) -> None:
        self.pyramid = Pyramid(path)
        self.tiling = tiling
        mpp = self.pyramid.header.resolve_mpp(mpp, fallback_mpp)
        left, top, width, height = self.pyramid.header.bounds
        tile_size_px = round(tiling.tile_um / mpp)
        if min(width, height) < tile_size_px:
            raise InputError(f"smaller than one tile: {width} × {height} px at {mpp:g} µm per pixel")
        self.grid = Grid(width // tile_size_px, height // tile_size_px, tile_size_px, left, top, mpp)
        overview_tile_px = self.grid.overview_tile_px
        # A level with half the overview's resolution is accurate enough, and much faster to read.
        self.overview = self.pyramid.read_grid_image(
            left,
            top,
            self.grid.columns,
            self.grid.rows,
            tile_size_px=tile_size_px,
            output_tile_px=overview_tile_px,
            downsample=2 * tile_size_px / overview_tile_px,
        )
        self.background_color: np.ndarray | None = None
        if detect_tint:
            self.background_color = estimate_background_color(
                self.overview, overview_tile_px, tiling.white_level
            )
        self.grid_indices = self._find_tissue_candidates()

    def close(self) -> None:
        """Close the slide."""
        self.pyramid.close()

    def read_tile(self, grid_index: int) -> np.ndarray:
        """Return the RGB tile at `grid_index`, `tiling.tile_px` wide, or raise `UnreadableTileError`."""
        x, y = self.grid.get_corners(np.array(grid_index)).tolist()
        size_px = self.grid.side
        region = self.pyramid.read_region(x, y, size_px, size_px, size_px / self.tiling.tile_px)
        return resize_square(region, self.tiling.tile_px)

    def _find_tissue_candidates(self) -> np.ndarray:
        """Return the grid indices of the tiles that are not clearly background in the overview."""
        # The thresholds are higher than in tile QC, because downsampling blends pale tissue into background.
        white_level = min(self.tiling.white_level + 8, 255)
        max_white_fraction = max(0.9, self.tiling.max_white_share)
        is_white = compute_white_mask(apply_white_balance(self.overview, self.background_color), white_level)
        size_px = self.grid.overview_tile_px
        tile_masks = is_white.reshape(self.grid.rows, size_px, self.grid.columns, size_px)
        return np.flatnonzero(tile_masks.mean(axis=(1, 3)) <= max_white_fraction)


class PrecutReader:
    """Reads one slide's precut tiles, which are `files` below `root`, through the interface of `SlideReader`.

    `tile_um` is their size, if known. `overview` starts white, and each tile is drawn into it when read.
    """

    def __init__(self, root: Path, files: tuple[str, ...], tiling: Tiling, tile_um: float | None) -> None:
        self.tiling = tiling
        self.grid, self.grid_indices = _infer_grid(files, tile_um)
        self.paths = {
            grid_index: root / file
            for grid_index, file in zip(self.grid_indices.tolist(), files, strict=True)
        }
        self.overview = self.grid.make_blank_overview()
        self.background_color = None  # precut tiles show too little background to estimate it
        self.original_jpeg: bytes | None = None  # the file of the last tile read, if it needs no re-encoding

    def close(self) -> None:
        """Do nothing, since no file stays open between reads."""

    def read_tile(self, grid_index: int) -> np.ndarray:
        """Return the RGB tile at `grid_index`, limited to `tile_px`, or raise `UnreadableTileError`."""
        path = self.paths[grid_index]
        try:
            content = path.read_bytes()
            with Image.open(io.BytesIO(content)) as image:
                if max(image.size) > MAX_TILE_PX:
                    raise ValueError(
                        f"over {MAX_TILE_PX} px, which is too large for a tile. It may be a slide"
                    )
                tile = resize_if_larger(to_rgb_on_white(image), self.tiling.tile_px)
                is_resized = tile.shape[:2] != (image.height, image.width)
                is_unchanged_jpeg = image.format == "JPEG" and image.mode == "RGB" and not is_resized
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UnreadableTileError(f"{path.name}: {error}") from None
        self.original_jpeg = content if is_unchanged_jpeg else None
        thumbnail = resize_square(tile, self.grid.overview_tile_px)
        self.overview[self.grid.get_overview_slices(grid_index)] = thumbnail
        return tile


def _infer_grid(files: tuple[str, ...], tile_um: float | None) -> tuple[Grid, np.ndarray]:
    """Return the grid of the coordinates in the file names, or a contact sheet, and the grid indices."""
    matches = [TILE_COORDINATE_PATTERN.match(PurePosixPath(file).name) for file in files]
    coordinate_matches = [match for match in matches if match]
    if len(coordinate_matches) < len(files) or len({match["slide"] for match in coordinate_matches}) != 1:
        return make_contact_sheet_grid(len(files))
    corners = np.array([(int(match["x"]), int(match["y"])) for match in coordinate_matches])
    steps = np.concatenate([np.diff(np.unique(coordinates)) for coordinates in corners.T])
    if not len(steps):
        return make_contact_sheet_grid(len(files))
    # Some tilers have a fractional stride, so the rounded steps differ by one pixel.
    stride = steps[steps <= steps.min() + 1].mean()
    origin = corners.min(axis=0)
    columns, rows = np.round((corners - origin) / stride).astype(int).T
    column_count = int(columns.max()) + 1
    row_count = int(rows.max()) + 1
    grid_indices = rows * column_count + columns
    if column_count * row_count > MAX_GRID_POSITION_COUNT or len(set(grid_indices)) < len(grid_indices):
        return make_contact_sheet_grid(len(files))
    left, top = origin.tolist()
    grid = Grid(column_count, row_count, round(stride), left, top)
    if tile_um and is_dense(grid, grid_indices):
        grid = replace(grid, mpp=tile_um / stride)
    return grid, grid_indices


def is_dense(grid: Grid, grid_indices: np.ndarray) -> bool:
    """Return whether enough tiles are adjacent to show that the stride of `grid` is the tile size."""
    is_last_column = grid_indices % grid.columns == grid.columns - 1
    has_right_neighbor = np.isin(grid_indices + 1, grid_indices) & ~is_last_column
    has_lower_neighbor = np.isin(grid_indices + grid.columns, grid_indices)
    return bool(has_right_neighbor.sum() + has_lower_neighbor.sum() >= MIN_ADJACENT_PAIR_COUNT)


# Background color


def estimate_background_color(
    overview: np.ndarray, overview_tile_px: int, white_level: int
) -> np.ndarray | None:
    """Return the RGB color of a tinted background, or None if the background is white or not found.

    The background is the brightest large area of `overview` that is uniform and nearly gray.
    `overview_tile_px` is the size of a tile in that image, and `white_level` is the QC threshold.
    """
    is_scanned = _compute_scanned_mask(overview)
    if not is_scanned.any():
        return None
    kernel_px = max(overview_tile_px // 4, 3)
    gradient = cv2.morphologyEx(overview, cv2.MORPH_GRADIENT, np.ones((kernel_px, kernel_px), np.uint8))
    is_uniform = cv2.inRange(gradient, (0,) * 3, (8,) * 3) > 0
    gray = cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)
    brightest_level = np.quantile(gray[is_scanned], 0.995)
    is_background = is_scanned & is_uniform & (gray >= max(brightest_level - 20, MIN_BACKGROUND_LEVEL))
    if is_background.sum() < 0.02 * is_scanned.sum():
        return None
    color = np.median(overview[is_background][::7], axis=0)
    red, green, blue = color
    is_stain = np.ptp(color) > 50 or green < min(red, blue) - 12
    is_white = color.min() > white_level + 5
    return None if is_stain or is_white else color


def apply_white_balance(image: np.ndarray, background_color: np.ndarray | None) -> np.ndarray:
    """Return `image` scaled so that `background_color`, if any, becomes white. A tint also affects tissue."""
    if background_color is None:
        return image
    return cv2.transform(image, np.diag(WHITE_BACKGROUND_LEVEL / background_color))


def is_dark(overview: np.ndarray, min_fraction: float) -> bool:
    """Return whether at least `min_fraction` of the scanned area of `overview` is dark in some channel."""
    is_scanned = _compute_scanned_mask(overview)
    pixels = overview[::3, ::3][is_scanned[::3, ::3]]
    return len(pixels) > 0 and bool(np.quantile(pixels.min(axis=1), min_fraction) < 70)


def _compute_scanned_mask(overview: np.ndarray) -> np.ndarray:
    """Return a mask that excludes the areas that the scanner skipped, which are pure white."""
    skipped_mask = cv2.inRange(overview, (253,) * 3, (255,) * 3)
    return cv2.dilate(skipped_mask, np.ones((5, 5), np.uint8)) == 0


# Stain


def get_stain_error(tissue_pixels: np.ndarray, *, is_whole_slide: bool) -> tuple[ReasonCode, str] | None:
    """Return a reason code and a message if `tissue_pixels` (pixels × RGB) are not H&E, and otherwise None.

    Only the hue is tested, so faded H&E passes. The test is more lenient unless `is_whole_slide`.
    `GRAYSCALE` is a defect of the file, whereas `OTHER_STAIN` is a valid slide that the study excludes.
    """
    if np.quantile(np.ptp(tissue_pixels, axis=1), 0.99) <= 4:
        return ReasonCode.GRAYSCALE, GRAYSCALE_ERROR
    hues = _compute_hues(tissue_pixels, np.full(3, WHITE_BACKGROUND_LEVEL))
    if not len(hues) or _compute_eosin_score(hues) >= MIN_EOSIN_SCORE:
        return None
    if not is_whole_slide:
        # A camera's color cast can hide eosin, so also try the brightest pixels as the white point.
        balanced_hues = _compute_hues(tissue_pixels, np.quantile(tissue_pixels, 0.99, axis=0))
        if _compute_eosin_score(balanced_hues) >= MIN_EOSIN_SCORE:
            return None
    red, green, blue = hues.T
    is_brown = (blue > green) & (green > red + 0.05)
    if is_brown.mean() > MIN_BROWN_FRACTION:
        return ReasonCode.OTHER_STAIN, BROWN_STAIN_ERROR
    # A few precut tiles of H&E can consist only of nuclei.
    return (ReasonCode.OTHER_STAIN, NO_EOSIN_ERROR) if is_whole_slide else None


def _compute_hues(pixels: np.ndarray, white_point: np.ndarray) -> np.ndarray:
    """Return the optical densities of the stained `pixels`, normalized to unit length."""
    density = np.maximum(-np.log((pixels + 1.0) / (white_point + 1.0)), 0)
    stained_density = density[density.max(axis=1) > 0.08]
    return stained_density / np.linalg.norm(stained_density, axis=1, keepdims=True)


def _compute_eosin_score(hues: np.ndarray) -> float:
    """Return the 90th percentile of the projection of `hues` onto `EOSIN_AXIS`."""
    return float(np.quantile(hues @ EOSIN_AXIS, 0.9)) if len(hues) else 0.0
