"""Simulated RGB images."""

from functools import cache

import cv2
import numpy as np

from histoslam.datasets.simulation import example_tissue

CLASS_COLORS = {"MSI": (200, 70, 90), "MSS": (90, 70, 200), "other": (60, 60, 60), "normal": (90, 200, 90)}


@cache
def simulate_tissue(rows=1, columns=1, seed=0):
    """Return a read-only image of `rows` × `columns` tumor tiles of 512 px, at 0.5 µm per pixel."""
    image = example_tissue(rows, columns, seed=seed)
    image.flags.writeable = False
    return image


def make_noisy_tile(color, rng, size_px=32):
    """Return a square tile of Gaussian noise around the RGB `color`."""
    return np.clip(rng.normal(color, 25, (size_px, size_px, 3)), 0, 255).astype(np.uint8)


def write_image(path, image):
    """Write an RGB `image` in the format that the suffix of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image[..., ::-1])[1].tobytes())
