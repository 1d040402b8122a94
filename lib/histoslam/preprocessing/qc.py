"""Tile quality control: rejecting background, uniform areas, pen marks and blur."""

import cv2
import numpy as np

from histoslam.config.schema import Tiling
from histoslam.preprocessing.stain import OPTICAL_DENSITY_LUT
from histoslam.utils.image import resize_if_larger, resize_square

ACCEPTED = "kept"  # the QC status of a usable tile, as `judge` returns it and as QC images show it
QC_TILE_PX = 256  # about an encoder's input size. Resizing makes the rules independent of `tile_px`
INK_KERNEL = np.ones((7, 7), np.uint8)  # 14 µm of a 256 µm tile: wider than a nucleus, narrower than a pen


def judge(tile: np.ndarray, rules: Tiling) -> str:
    """Return the QC status of the RGB `tile`: "kept", "background", "flat", "pen" or "blur".

    `rules` is the study's `[tiling]` section, which holds the thresholds.
    """
    resized = resize_if_larger(tile, QC_TILE_PX)
    if compute_white_mask(resized, rules.white_level).mean() > rules.max_white_share:
        return "background"
    _, channel_stds = cv2.meanStdDev(resized)
    if channel_stds.max() < rules.min_channel_std:
        return "flat"
    if compute_ink_fraction(resized) > rules.max_ink_share:
        return "pen"
    if compute_edge_fraction(resized, rules.white_level) < rules.min_edge_share:
        return "blur"
    return ACCEPTED


def compute_white_mask(image: np.ndarray, white_level: int) -> np.ndarray:
    """Return a mask of the pixels of `image` whose three channels all exceed `white_level`."""
    return cv2.inRange(image, (white_level + 1,) * 3, (255,) * 3) > 0


def compute_edge_fraction(tile: np.ndarray, white_level: int) -> float:
    """Return the number of Canny edge pixels per tissue pixel, which is low in a blurred tile."""
    gray = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY)
    tissue_mask = (~compute_white_mask(tile, white_level)).view(np.uint8)
    _, tissue_std = cv2.meanStdDev(gray, mask=tissue_mask)
    # Scale the thresholds by the contrast, so that pale tissue is not classified as blur.
    contrast = np.clip(tissue_std.item() / 40, 0.3, 1).item()
    edge_count = cv2.countNonZero(cv2.Canny(gray, 80 * contrast, 200 * contrast))
    return float(edge_count / max(cv2.countNonZero(tissue_mask), 1))


def compute_ink_fraction(tile: np.ndarray) -> float:
    """Return the fraction of `tile` that is covered by pen ink.

    Ink also tints the gaps between cells, which stain does not. Testing the brightest color in each
    neighborhood therefore distinguishes blue ink from strong hematoxylin.
    """
    brightest = cv2.dilate(resize_square(tile, 128), INK_KERNEL)
    red, green, blue = cv2.split(cv2.LUT(brightest, OPTICAL_DENSITY_LUT))  # optical densities
    # Both stains absorb green most. Green and blue ink absorb red most, and red ink also absorbs blue.
    is_green_or_blue = (red - green > 0.1) & (red > 0.55)
    is_red = (green - red > 0.6) & (blue - red > 0.65 * (green - red))
    is_black = (red > 1.0) & (green > 1.0) & ((green - red < 0.3) | (np.minimum(red, blue) > 1.6))
    ink_mask = (is_green_or_blue | is_red | is_black).view(np.uint8)
    return float(cv2.morphologyEx(ink_mask, cv2.MORPH_OPEN, INK_KERNEL).mean())  # ignores small spots
