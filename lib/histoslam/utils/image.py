"""Resizing square images."""

import cv2
import numpy as np


def resize_if_larger(image: np.ndarray, size_px: int) -> np.ndarray:
    """Return `image` resized to a square of `size_px` if both its dimensions exceed that, else unchanged."""
    return resize_square(image, size_px) if min(image.shape[:2]) > size_px else image


def resize_square(image: np.ndarray, size_px: int, antialias_ratio: float = 1.1) -> np.ndarray:
    """Return `image` resized to `size_px` × `size_px`.

    Downsampling by a factor of `antialias_ratio` or more averages pixels, since interpolation would alias.
    """
    if image.shape[:2] == (size_px, size_px):
        return image
    downsampling_factor = len(image) / size_px
    if downsampling_factor < 1:
        interpolation = cv2.INTER_CUBIC
    elif downsampling_factor < antialias_ratio:
        interpolation = cv2.INTER_LINEAR
    else:
        interpolation = cv2.INTER_AREA
    return cv2.resize(image, (size_px, size_px), interpolation=interpolation)
