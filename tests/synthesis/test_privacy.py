"""The privacy audit: near-copies of training tiles, and membership inference."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

from histoslam.preprocessing.tile_store import decode_jpeg, encode_jpeg
from histoslam.synthesis.privacy import (
    NearCopyDetector,
    compute_bandpass_thumbnails,
    find_nearest_neighbors,
    score_feature_membership,
    score_thumbnail_membership,
    summarize_privacy_audit,
)
from histoslam.utils.image import resize_square
from support.images import simulate_tissue
from support.real_data import REAL_DATA, requires_real_data


class TileSplits(NamedTuple):
    training: np.ndarray
    held_out: np.ndarray
    independent: np.ndarray  # the output of a generator that copies nothing


def simulate_tiles():
    image = simulate_tissue(8, 9, seed=5)
    return [
        resize_square(image[top : top + 256, left : left + 256], 64)
        for top in range(0, 4096, 256)
        for left in range(0, 4608, 256)
    ]


def load_real_tiles():
    paths = sorted(REAL_DATA.glob("tcga-crc/train/*/*.jpg"))[:900]
    return [resize_square(decode_jpeg(path.read_bytes()), 64) for path in paths]


@pytest.fixture(
    scope="module", params=[simulate_tiles, pytest.param(load_real_tiles, marks=requires_real_data)]
)
def tile_splits(request):
    tiles = np.random.default_rng(0).permutation(np.array(request.param()))
    return TileSplits(*np.split(tiles, 3))


def audit_tiles(tile_splits, synthetic_tiles):
    """Return the audit's result and its row for each synthetic tile. A real patient has three tiles."""
    training = compute_bandpass_thumbnails([tile_splits.training])
    held_out = compute_bandpass_thumbnails([tile_splits.held_out])
    synthetic = compute_bandpass_thumbnails([synthetic_tiles])
    members = [f"member{index // 3}" for index in range(len(training))]
    non_members = [f"held_out{index // 3}" for index in range(len(held_out))]
    scores = score_thumbnail_membership(
        synthetic, np.vstack([training, held_out]), pd.Series(members + non_members)
    )
    detector = NearCopyDetector(training, find_nearest_neighbors(held_out, training))
    neighbors = detector.detect_copies(synthetic)
    result = summarize_privacy_audit(
        detector, neighbors, scores.to_frame("membership"), set(members), resample_count=300, seed=0
    )
    return result, neighbors


def make_near_copies(tiles):
    """Flip or rotate each tile, shift it by up to 5%, brighten it, and encode it again."""
    near_copies = []
    for index, tile in enumerate(tiles):
        flipped = tile if index % 8 < 4 else tile[:, ::-1]
        padded = np.pad(np.rot90(flipped, index), [(3, 3), (3, 3), (0, 0)], "reflect")
        top, left = index % 7, 3 * index % 7
        brightened = padded[top : top + 64, left : left + 64] * 0.9 + 20
        near_copies.append(decode_jpeg(encode_jpeg(brightened.astype(np.uint8), 60)))
    return near_copies


def test_audit_passes_independent_tiles(tile_splits):
    result, _ = audit_tiles(tile_splits, tile_splits.independent)
    assert result["audit"] == "quiet"
    assert result["near_copy_share"] < 0.05
    assert result["membership_low"] < 0.5 < result["membership_high"]


def test_audit_detects_near_copies_and_finds_their_sources(tile_splits):
    near_copies = make_near_copies(tile_splits.training[:40])
    result, neighbors = audit_tiles(tile_splits, [*near_copies, *tile_splits.independent])
    assert neighbors.match[:40].tolist() == list(range(40))
    assert neighbors.near_copy[:40].all()
    assert "near-copies" in result["audit"]


def test_audit_fails_on_a_single_exact_copy(tile_splits):
    transposed_copy = np.rot90(tile_splits.training[0][:, ::-1]).copy()
    result, _ = audit_tiles(tile_splits, [transposed_copy, *tile_splits.independent])
    assert result["n_copies"] == 1
    assert result["audit"] == "fired: copies"


def test_membership_is_inferred_when_one_tile_per_patient_is_copied(tile_splits):
    result, _ = audit_tiles(tile_splits, make_near_copies(tile_splits.training[::3]))
    assert result["membership_low"] > 0.9


def search_exhaustively(query, references):
    """Return the highest cosine similarity to `references` over 8 orientations and 25 shifts of `query`."""
    orientations = [np.rot90(image, turn_count) for image in (query, query.T) for turn_count in range(4)]
    crops = [
        image[top : top + 20, left : left + 20].ravel()
        for image in orientations
        for top, left in np.ndindex(5, 5)
    ]
    return cosine_similarity(np.array(crops), references[:, 2:22, 2:22].reshape(len(references), -1)).max()


def test_nearest_neighbor_search_matches_exhaustive_search_on_blended_copies(tile_splits):
    near_copies = np.array(make_near_copies(tile_splits.training[:60]))
    blends = (0.6 * near_copies + 0.4 * tile_splits.independent[:60]).astype(np.uint8)
    queries = compute_bandpass_thumbnails([blends])
    references = compute_bandpass_thumbnails([tile_splits.training, tile_splits.held_out])
    expected = np.array([search_exhaustively(query, references) for query in queries])
    has_match = expected > 0.6
    assert has_match.sum() > 20
    is_close = np.isclose(find_nearest_neighbors(queries, references).similarity, expected, atol=1e-4)
    assert is_close[has_match].mean() > 0.95


@pytest.mark.parametrize(("reuses_latents", "min_auroc", "max_auroc"), [(False, 0.35, 0.65), (True, 0.9, 1)])
def test_feature_attack_detects_reused_patient_latents(reuses_latents, min_auroc, max_auroc):
    rng = np.random.default_rng(0)
    patients = pd.Series(np.arange(800) // 8)
    patient_latents = rng.normal(size=(100, 32))
    real = patient_latents[patients] + rng.normal(size=(800, 32))
    synthetic_latents = patient_latents[:50] if reuses_latents else rng.normal(size=(50, 32))
    synthetic = synthetic_latents.repeat(10, axis=0) + rng.normal(3, size=(500, 32))
    auroc = roc_auc_score(np.arange(100) < 50, score_feature_membership(synthetic, real, patients))
    assert min_auroc < auroc <= max_auroc
