"""The default method's head, pooling and out-of-distribution detector, on simulated features."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

import histoslam as hs
from histoslam.mil.classifier import Classifier
from histoslam.mil.heads import standardize_in_place
from histoslam.mil.lda import QrProjection, fit_discriminant
from histoslam.mil.ood import fit_ood_subspace
from support.notebooks import load_function


@pytest.fixture(scope="module")
def notebook_discriminant():
    return load_function("02", "fit_discriminant")


@given(st.integers(8, 60), st.integers(2, 80), st.integers(1, 5), st.integers(0, 99))
def test_discriminant_matches_the_notebook_formula(
    notebook_discriminant, patient_count, feature_count, hospital_count, seed
):
    """With more features than patients, the library solves a smaller system."""
    rng = np.random.default_rng(seed)
    is_positive = np.arange(patient_count) % 3 == 0
    hospitals = pd.factorize(rng.integers(hospital_count, size=patient_count))[0]
    scales = rng.uniform(0.5, 9, feature_count)
    means = rng.normal(5, scales, (patient_count, feature_count)) + hospitals[:, None]
    expected = notebook_discriminant(means, is_positive, hospitals)
    weight, _ = fit_discriminant(QrProjection(means.copy()), (~is_positive).astype(int), pd.Series(hospitals))
    actual = weight[0] - weight[1]
    np.testing.assert_allclose(
        actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-6
    )


def test_hospital_adjustment_is_robust_to_a_reversed_batch_effect():
    """Feature 0 is the signal. Feature 1 is a batch effect, whose correlation with the label reverses."""
    rng = np.random.default_rng(0)
    hospitals = np.arange(600) % 6

    def simulate_cohort(prevalences):
        labels = (rng.random(600) < np.array(prevalences)[hospitals % 2]).astype(int)
        features = rng.normal(size=(600, 30))
        features[:, :2] += np.c_[1.5 * labels, 4 * (hospitals % 2)]
        return features, labels

    train_features, train_labels = simulate_cohort([0.15, 0.85])
    test_features, test_labels = simulate_cohort([0.85, 0.15])

    def compute_test_auroc(groups):
        weight, _ = fit_discriminant(QrProjection(train_features.copy()), train_labels, pd.Series(groups))
        return roc_auc_score(test_labels, test_features @ weight[1])

    assert compute_test_auroc(hospitals) > 0.8
    assert compute_test_auroc(np.zeros_like(hospitals)) < 0.6


def test_discriminant_separates_three_classes():
    labels = np.arange(150) % 3
    features = np.random.default_rng(0).normal(size=(150, 8)) + 6 * np.eye(8)[labels] + 100
    weight, bias = fit_discriminant(QrProjection(features.copy()), labels, pd.Series(np.arange(150) % 4))
    assert ((features @ weight.T + bias).argmax(axis=1) == labels).mean() > 0.98


@given(st.integers(1, 30), st.integers(2, 4), st.integers(0, 99))
def test_mean_logit_pooling_equals_scoring_the_tumor_weighted_mean(tile_count, class_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(tile_count, 5))
    weight, bias = rng.normal(size=(class_count + 1, 5)), rng.normal(size=class_count + 1)
    probabilities = Classifier((), None, weight, bias, is_gated=True).probabilities(features)
    mean = np.average(features, axis=0, weights=expit(-(features @ weight[-1] + bias[-1])))
    assert probabilities.sum(axis=1) == pytest.approx(1)
    expected = softmax(weight[:-1] @ mean + bias[:-1])
    assert hs.mean_logit_score(probabilities, range(class_count)) == pytest.approx(expected)


def test_only_a_shift_outside_the_training_subspace_is_out_of_distribution():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, 40))

    def sample_tiles(count):
        return (rng.normal(0, 3, (count, 4)) @ basis + rng.normal(size=(count, 40))).astype(np.float32)

    features = sample_tiles(2000)
    detector = fit_ood_subspace(features, *standardize_in_place(features))
    detector = detector.fit_threshold(
        [detector.compute_distances(sample_tiles(10)).mean() for _ in range(50)]
    )

    def is_out_of_distribution(tiles):
        return detector.is_out_of_distribution(detector.compute_distances(tiles).mean())

    assert not is_out_of_distribution(sample_tiles(10))
    assert not is_out_of_distribution(sample_tiles(10) + 6 * basis[0])
    assert is_out_of_distribution(sample_tiles(10) + rng.normal(0, 2, 40))
