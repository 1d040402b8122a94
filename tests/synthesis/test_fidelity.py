"""Distances between real and synthetic features, and the ROC band of the classifiers' figure."""

import numpy as np
import pytest
from scipy.linalg import sqrtm
from sklearn.metrics import roc_curve
from sklearn.metrics.pairwise import polynomial_kernel

from histoslam.metrics.roc import roc_band
from histoslam.synthesis.fidelity import (
    compute_fidelity_metrics,
    compute_frechet_distance,
    compute_kernel_distance,
)


def sample_features(seed, count=200, mean=0.0):
    return np.random.default_rng(seed).normal(mean, [1, 2, 0.5, 1], (count, 4))


def test_kid_is_the_unbiased_estimate_under_scikit_learns_kernel():
    real, synthetic = sample_features(0, 30), sample_features(1, 20, mean=1)
    within_set_means = [
        polynomial_kernel(features)[~np.eye(len(features), dtype=bool)].mean()
        for features in (real, synthetic)
    ]
    expected = sum(within_set_means) - 2 * polynomial_kernel(real, synthetic).mean()
    assert compute_kernel_distance(real, synthetic) == pytest.approx(expected)


def test_frechet_distance_matches_the_closed_form():
    real, synthetic = sample_features(0), sample_features(1, mean=1) @ sample_features(2, 4)
    real_covariance, synthetic_covariance = np.cov(real.T), np.cov(synthetic.T)
    mean_term = ((real.mean(0) - synthetic.mean(0)) ** 2).sum()
    product_root = sqrtm(real_covariance @ synthetic_covariance).real
    covariance_term = np.trace(real_covariance + synthetic_covariance - 2 * product_root)
    assert compute_frechet_distance(real, synthetic) == pytest.approx(mean_term + covariance_term)


@pytest.fixture
def unimodal():
    return sample_features(2, 400)


@pytest.fixture
def bimodal():
    return np.vstack([sample_features(0), sample_features(1, mean=30)])


def test_dropped_mode_lowers_recall(bimodal, unimodal):
    result = compute_fidelity_metrics(bimodal, unimodal)
    assert result["precision"] == pytest.approx(0.95, abs=0.05)
    assert result["recall"] == pytest.approx(0.47, abs=0.05)


def test_spurious_mode_lowers_precision(unimodal, bimodal):
    result = compute_fidelity_metrics(unimodal, bimodal)
    assert result["precision"] == pytest.approx(0.47, abs=0.05)
    assert result["recall"] == pytest.approx(0.95, abs=0.05)


def test_roc_band_contains_scikit_learns_curve():
    labels = np.arange(100) % 2
    scores = np.random.default_rng(0).normal(labels)
    band = roc_band(labels, scores, np.arange(100), resample_count=300, seed=0)
    false_positive_rates, sensitivities, _ = roc_curve(labels, scores, drop_intermediate=False)
    expected = [sensitivities[false_positive_rates <= rate + 1e-9].max() for rate in band.false_positive_rate]
    assert band.sensitivity.tolist() == pytest.approx(expected)
    assert band.sensitivity.between(band.low, band.high).all()
    assert 0.2 < (band.high - band.low)[20] < 0.6
