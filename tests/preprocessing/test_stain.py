import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchstain.base.normalizers import MacenkoNormalizer

from histoslam.preprocessing.stain import INCIDENT_INTENSITY, REFERENCE_STAINS, fit_stains, normalize
from support.images import simulate_tissue
from support.real_data import REAL_DATA, requires_real_data

FIRST_STAINS = [(0.6, 0.73, 0.33), (0.3, 0.85, 0.42)]
SECOND_STAINS = [(0.8, 0.6, 0.4), (0.28, 0.6, 0.45)]


def compute_error_against_torchstain(tile):
    """Return the mean absolute difference between the two normalizations of `tile`."""
    normalizer = MacenkoNormalizer(backend="torch")
    normalizer.HERef = torch.tensor(REFERENCE_STAINS.vectors).float()
    normalizer.maxCRef = torch.tensor(REFERENCE_STAINS.strengths).float()
    expected = normalizer.normalize(torch.tensor(tile).permute(2, 0, 1), Io=INCIDENT_INTENSITY, stains=False)[
        0
    ].numpy()
    return np.abs(normalize(tile) - expected).mean()


@pytest.mark.parametrize("seed", range(3))
def test_normalization_matches_torchstain(seed):
    assert compute_error_against_torchstain(simulate_tissue(seed=seed)) < 2


@requires_real_data
def test_normalization_matches_torchstain_on_real_tissue():
    files = sorted(REAL_DATA.glob("ebhi/BLOCKS/*/*.jpg"))[::40] + sorted(REAL_DATA.glob("artefacts/tissue-*"))
    tiles = [np.array(Image.open(file).convert("RGB")) for file in files]
    assert np.mean([compute_error_against_torchstain(tile) for tile in tiles]) < 2


def simulate_staining(stain_vectors):
    """Return the same simulated tissue, stained with these hematoxylin and eosin vectors."""
    concentrations = np.random.default_rng(0).uniform(0.6, 1.5, (128, 128, 2))
    concentrations[:20, :, 0] = concentrations[-20:, :, 1] = 0
    return (255 * np.exp(-concentrations @ np.array(stain_vectors))).astype(np.uint8)


def test_fit_stains_recovers_the_hematoxylin_vector():
    hematoxylin = np.array(FIRST_STAINS[0])
    actual = fit_stains(simulate_staining(FIRST_STAINS)).vectors[:, 0]
    assert actual == pytest.approx(hematoxylin / np.linalg.norm(hematoxylin), abs=0.02)


def test_normalization_removes_the_difference_between_two_stainings():
    first, second = simulate_staining(FIRST_STAINS), simulate_staining(SECOND_STAINS)
    assert np.abs(first.astype(int) - second).mean() > 8
    assert np.abs(normalize(first).astype(int) - normalize(second)).mean() < 1.5


@given(st.tuples(*[st.integers(0, 255)] * 3))
def test_uniform_tile_is_unchanged(color):
    tile = np.full((32, 32, 3), color, np.uint8)
    assert np.array_equal(normalize(tile), tile)


def test_tile_with_only_eosin_is_unchanged():
    concentration = np.random.default_rng(0).uniform(0.9, 1.4, (64, 64, 1))
    tile = (255 * np.exp(-concentration * REFERENCE_STAINS.vectors[:, 1])).astype(np.uint8)
    assert np.array_equal(normalize(tile), tile)


def test_white_pixels_do_not_overflow():
    tile = simulate_tissue().copy()
    tile[:50] = 255
    assert normalize(tile)[:50].min() >= 250
