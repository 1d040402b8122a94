"""The AUROC within hospitals or folds, and the binomial bounds of sensitivity."""

from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import binomtest

from histoslam.metrics.classification import compute_lower_bound, compute_min_case_count
from histoslam.metrics.roc import compute_auroc, compute_roc_points
from support.hospital_simulations import TRUE_WITHIN_HOSPITAL_AUROC, simulate_within_hospital_interval


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6), st.sampled_from("abc")), min_size=2, max_size=50))
def test_grouped_auroc_counts_only_pairs_within_a_group(rows):
    labels, scores, groups = map(np.array, zip(*rows, strict=True))
    concordances = [
        (np.sign(scores[positive] - scores[negative]) + 1) / 2
        for positive, negative in product(np.flatnonzero(labels), np.flatnonzero(~labels))
        if groups[positive] == groups[negative]
    ]
    assume(concordances)
    expected = np.mean(concordances)
    assert compute_auroc(labels, scores, groups) == pytest.approx(expected)
    false_positive_rates, true_positive_rates = compute_roc_points(labels, scores, groups)
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected, abs=0.003)


def test_within_hospital_interval_contains_the_true_auroc():
    low, high = simulate_within_hospital_interval(np.random.default_rng(0))
    assert 0.5 < low <= TRUE_WITHIN_HOSPITAL_AUROC <= high < 1


@pytest.mark.parametrize(("success_count", "trial_count"), [(26, 26), (37, 39), (0, 4), (59, 59)])
def test_lower_bound_is_the_exact_binomial_bound(success_count, trial_count):
    expected = binomtest(success_count, trial_count, alternative="greater").proportion_ci().low
    assert compute_lower_bound(success_count, trial_count) == pytest.approx(expected)


def test_lower_bound_of_95_percent_requires_59_cases():
    assert compute_lower_bound(58, 58) < 0.95 < compute_lower_bound(59, 59)
    assert compute_min_case_count(0.95) == 59
