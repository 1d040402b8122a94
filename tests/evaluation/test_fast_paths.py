"""Vectorized permutations and the tiles-per-slide curve, against ordinary cross-validation."""

import numpy as np
import pytest

import histoslam as hs
from histoslam.evaluation.resampling import compute_tile_curve, sample_equal_size_bags
from support.feature_cohorts import write_feature_cohort
from support.hospital_simulations import cross_validate_default
from support.studies import MSI_TARGET, OUTCOME_TARGETS, preprocess_study


@pytest.fixture(scope="module", params=[0, 2], ids=["two classes", "with normal slides"])
def study(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    cohort = write_feature_cohort(directory, "a", 60, normal_every=request.param) + 'hospital = "SITE"'
    return preprocess_study(directory, cohort, MSI_TARGET, OUTCOME_TARGETS)


@pytest.mark.parametrize("target", ["msi", "score", "os"])
def test_vectorized_permutations_match_retraining(study, target):
    bags = study.bags(target).in_memory(10_000)
    scores = hs.cross_validate(hs.standard_methods(bags), bags, calls=False)
    actual = scores.permuted(map(np.random.default_rng, range(4)))
    permuted_bags = [bags.shuffled(np.random.default_rng(seed)) for seed in range(4)]
    expected = [cross_validate_default(permuted, calls=False).aurocs().auroc[0] for permuted in permuted_bags]
    # Retraining also refits the tumor detector, whose patient weights depend on the labels.
    tolerance = 0.01 if bags.has_normal_class else 1e-9
    assert actual.auroc.tolist() == pytest.approx(expected, abs=tolerance)
    assert set(actual.method) == {"default"}
    assert np.std(expected) > 0.02


def test_tile_curve_rises_from_one_tile_to_the_full_auroc(study):
    bags = study.bags("msi")
    scores = cross_validate_default(bags, calls=False)
    curve, rng = compute_tile_curve(scores), np.random.default_rng(0)
    assert curve.tiles_per_slide.tolist() == [1, 2, 4, 8, 12]
    assert curve.auroc.iloc[-1] == pytest.approx(scores.aurocs().auroc[0])
    single_tile_aurocs = [
        scores.score_bags(sample_equal_size_bags(bags, 1, rng)).aurocs().auroc[0] for _ in range(10)
    ]
    assert curve.auroc[0] == pytest.approx(np.mean(single_tile_aurocs), abs=0.05)
    assert curve.auroc[0] < curve.auroc.iloc[-1] - 0.03
