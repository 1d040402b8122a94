import cv2
import numpy as np
import pytest
from PIL import Image

from histoslam.config.schema import Tiling
from histoslam.preprocessing.qc import judge
from support.images import simulate_tissue
from support.real_data import REAL_DATA, requires_real_data


def classify_tile(tile):
    return judge(tile, Tiling())


def classify_file(path):
    return classify_tile(np.array(Image.open(path).convert("RGB")))


@pytest.mark.parametrize(("white_row_count", "expected"), [(0, "kept"), (200, "kept"), (270, "background")])
def test_tile_over_half_white_is_background(white_row_count, expected):
    tile = simulate_tissue().copy()
    tile[:white_row_count] = 240
    assert classify_tile(tile) == expected


@pytest.mark.parametrize(("sigma", "expected"), [(1, "kept"), (8, "blur")])
def test_only_strong_blur_is_rejected(sigma, expected):
    assert classify_tile(cv2.GaussianBlur(simulate_tissue(), (0, 0), sigma)) == expected


def test_low_contrast_tissue_beside_background_is_not_blur():
    tile = (simulate_tissue() * 0.45 + 30).astype(np.uint8)
    tile[:230] = 245
    assert classify_tile(tile) == "kept"


def test_black_ink_over_dense_eosin_is_pen():
    tile = (simulate_tissue() * (0.9, 0.45, 0.7)).astype(np.uint8)
    tile[200:320] = tile[200:320] * 0.2
    assert classify_tile(tile) == "pen"


def test_pale_tissue_is_not_blur():
    assert classify_tile((225 - (255 - simulate_tissue()) * 0.3).astype(np.uint8)) == "kept"


@pytest.mark.parametrize("color", [(0, 0, 0), (200, 120, 180)])
def test_uniform_tile_is_flat(color):
    assert classify_tile(np.full((512, 512, 3), color, np.uint8)) == "flat"


@pytest.mark.parametrize("ink", [(70, 110, 220), (60, 70, 170), (60, 170, 120), (60, 60, 60), (230, 50, 60)])
def test_translucent_ink_over_sharp_tissue_is_pen(ink):
    tile = simulate_tissue().copy()
    tile[200:320] = tile[200:320] * (np.array(ink) / 255)
    assert classify_tile(tile) == "pen"


@requires_real_data
def test_real_artifacts_get_the_expected_qc_status():
    expected = {
        "almost-white-1": "background",
        "medium-nuclei-score-green-pen-level1": "pen",
        "medium-nuclei-score-level1": "kept",
        "no-tissue-green-pen": "pen",
        "no-tissue-line": "background",
        "no-tissue-red-pen": "pen",
        "tcga-red-pen": "pen",
        "tissue-level0-4302-10273-4814-10785": "kept",
        "very-low-nuclei-score-red-pen-level1": "pen",
        "wsi-blue-pen": "background",
    }
    assert {path.stem: classify_file(path) for path in (REAL_DATA / "artefacts").iterdir()} == expected


@requires_real_data
def test_real_hematoxylin_rich_tissue_is_accepted():
    assert np.mean([classify_file(path) == "kept" for path in REAL_DATA.glob("ebhi/BLOCKS/*/*.jpg")]) >= 0.98
