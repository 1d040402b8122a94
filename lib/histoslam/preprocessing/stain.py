"""Macenko stain normalization: convert to optical density, apply a 3 × 3 matrix, and convert back."""

from dataclasses import dataclass

import cv2
import numpy as np

INCIDENT_INTENSITY = 255
# The optical density of each 8-bit intensity.
OPTICAL_DENSITY_LUT = -np.log((np.arange(256, dtype=np.float32) + 1) / INCIDENT_INTENSITY)
ALPHA = 1  # the percentage of angles at each extreme that is discarded as noise
BETA = 0.15  # the minimum optical density of a stained pixel, in every channel
SAMPLE_PIXEL_COUNT = 16_384
MIN_STAINED_PIXEL_COUNT = 64
MIN_STAIN_ANGLE_DEGREES = 3
MIN_STRENGTH = 0.1


@dataclass(frozen=True)
class Stains:
    """The colors and strengths of hematoxylin and eosin in an image."""

    vectors: np.ndarray  # optical densities, RGB × (hematoxylin, eosin), with columns of unit length
    strengths: np.ndarray  # the 99th percentile of each stain's concentration


# The result of `fit_stains` on the reference image that the SLAM paper links to.
REFERENCE_STAINS = Stains(
    np.array([[0.5102, 0.1929], [0.7607, 0.8715], [0.4013, 0.4509]]), np.array([1.9478, 1.0650])
)


def normalize(tile: np.ndarray, stains: Stains | None = None) -> np.ndarray:
    """Return the RGB `tile` in the colors of `REFERENCE_STAINS`.

    `stains` is a fit to the whole slide. By default the tile itself is fitted, and is returned unchanged
    if it does not show two stains, because the fit would be noise.
    """
    stains = stains or fit_stains(tile)
    if stains is None:
        return tile
    # Unmix the density into two concentrations, rescale them, and remix them with the reference vectors.
    target_vectors = REFERENCE_STAINS.vectors * (REFERENCE_STAINS.strengths / stains.strengths)
    density_transform = target_vectors @ np.linalg.pinv(stains.vectors)
    # log(intensity) = log(incident intensity) - density, clipped at white.
    log_white = np.log(INCIDENT_INTENSITY)
    affine_transform = np.column_stack([-density_transform, np.full(3, log_white)])
    log_intensity = cv2.transform(cv2.LUT(tile, OPTICAL_DENSITY_LUT), affine_transform)
    _, log_intensity = cv2.threshold(log_intensity, log_white, 0, cv2.THRESH_TRUNC)
    return cv2.convertScaleAbs(cv2.exp(log_intensity))


def fit_stains(tile: np.ndarray) -> Stains | None:
    """Return the hematoxylin and eosin of the RGB `tile`, or None if it does not show two stains."""
    pixels = tile.reshape(-1, 3)
    step = (len(pixels) // SAMPLE_PIXEL_COUNT) | 1  # odd, so it does not align with rows or JPEG blocks
    density = cv2.LUT(np.ascontiguousarray(pixels[::step].T), OPTICAL_DENSITY_LUT)  # RGB × pixels
    stained_density = density.compress(density.min(axis=0) >= BETA, axis=1)
    if stained_density.shape[1] < MIN_STAINED_PIXEL_COUNT:
        return None
    # Every pixel is a mixture of the two stains, so the stains are the extreme directions in a plane.
    plane = _fit_plane(stained_density)
    x, y = plane.T @ stained_density
    extreme_angles = _compute_percentiles(np.arctan2(y, x), [ALPHA, 100 - ALPHA])
    if np.degrees(extreme_angles[1] - extreme_angles[0]) < MIN_STAIN_ANGLE_DEGREES:
        return None
    vectors = plane @ np.array([np.cos(extreme_angles), np.sin(extreme_angles)])
    vectors = vectors[:, np.argsort(-vectors[0])]  # hematoxylin, which absorbs more red, comes first
    concentrations = np.linalg.pinv(vectors) @ density
    strengths = _compute_percentiles(concentrations, [99])[:, 0]
    return Stains(vectors, strengths) if strengths.min() >= MIN_STRENGTH else None


def _fit_plane(density: np.ndarray) -> np.ndarray:
    """Return a 3 × 2 basis of the plane of the first two principal components of `density`."""
    mean = density.mean(axis=1)
    centered = density - mean[:, None]
    _, eigenvectors = np.linalg.eigh(centered @ centered.T)  # in order of increasing variance
    plane = eigenvectors[:, 1:]
    # Rotate the first axis toward the mean color, so that the pixels' angles cannot wrap around.
    mean_x, mean_y = mean @ plane
    angle = np.arctan2(mean_y, mean_x)
    return plane @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _compute_percentiles(values: np.ndarray, percents: list[int]) -> np.ndarray:
    """Return percentiles along the last axis. Sorting is several times faster than `np.percentile`."""
    ranks = [round(percent / 100 * (values.shape[-1] - 1)) for percent in percents]
    return np.sort(values)[..., ranks]
