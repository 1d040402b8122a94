import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score, roc_curve

from histoslam.metrics.roc import bootstrap_interval, compute_auroc, compute_roc_points, delong_test
from support.real_data import REAL_DATA, requires_real_data

TIED_SCORES = st.lists(st.integers(0, 6), min_size=2, max_size=15)


@given(TIED_SCORES, TIED_SCORES)
def test_auroc_and_roc_curve_match_scikit_learn(positives, negatives):
    labels, scores = [1] * len(positives) + [0] * len(negatives), positives + negatives
    assert compute_auroc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))
    expected_curve = roc_curve(labels, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(compute_roc_points(labels, scores), expected_curve)


def test_auroc_and_interval_are_nan_for_a_single_class():
    assert np.isnan(compute_auroc([1, 1], [0.2, 0.4]))
    assert np.isnan(bootstrap_interval([1, 1], [0.2, 0.4], ["a", "b"])).all()


def test_bootstrap_interval_matches_scipy():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(1, 1, 30).round(1), rng.normal(0, 1, 70).round(1)
    expected = bootstrap(
        (positives, negatives),
        lambda first, second: ((first[:, None] > second) + 0.5 * (first[:, None] == second)).mean(),
        method="percentile",
        n_resamples=4000,
        rng=1,
    ).confidence_interval
    actual = bootstrap_interval([1] * 30 + [0] * 70, np.r_[positives, negatives], np.arange(100))
    assert actual == pytest.approx(expected, abs=0.012)


def test_repeated_slides_of_the_same_patients_do_not_narrow_the_interval():
    labels, patients = np.arange(40) % 2, np.arange(40)
    scores = np.random.default_rng(0).normal(labels)
    repeated = bootstrap_interval(np.tile(labels, 9), np.tile(scores, 9), np.tile(patients, 9))
    assert repeated == pytest.approx(bootstrap_interval(labels, scores, patients))


@pytest.mark.parametrize("seed", range(5))
def test_delong_variance_equals_jackknife_variance(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(14) < 6
    first, second = rng.normal(labels).round(1), rng.normal(labels).round(1)

    def compute_difference(mask):
        return roc_auc_score(labels[mask], first[mask]) - roc_auc_score(labels[mask], second[mask])

    replicates = np.array([compute_difference(np.arange(14) != index) for index in range(14)])
    variance = sum((len(group) - 1) * group.var() for group in (replicates[labels], replicates[~labels]))
    z_score = delong_test(labels, first, second)["z"]
    assert z_score * variance**0.5 == pytest.approx(compute_difference(...), abs=1e-9)


def test_delong_p_value_is_1_for_identical_scores():
    assert delong_test([0, 0, 1, 1], [1, 3, 2, 4], [1, 3, 2, 4])["p"] == 1


@pytest.fixture(scope="module")
def asah():
    """The example data of the R package pROC."""
    table = pd.read_csv(REAL_DATA / "statistics" / "aSAH.csv")
    return table.assign(label=table.outcome == "Poor")


@requires_real_data
@pytest.mark.parametrize(("marker", "expected"), [("s100b", 0.7313685637), ("wfns", 0.8236788618)])
def test_auroc_matches_proc(asah, marker, expected):
    assert compute_auroc(asah.label, asah[marker]) == pytest.approx(expected, abs=1e-9)


@requires_real_data
def test_delong_test_matches_proc(asah):
    result = delong_test(asah.label, asah.wfns, asah.s100b)
    assert result["z"] == pytest.approx(2.20898359, abs=1e-8)
    assert result["p"] == pytest.approx(0.02717578, abs=1e-8)


@requires_real_data
def test_delong_interval_matches_proc(asah):
    """Against a constant score, the interval of the difference is that of the AUROC minus 0.5."""
    result = delong_test(asah.label, asah.ndka, np.zeros(len(asah)))
    assert result["difference_low"] + 0.5 == pytest.approx(0.501244999, abs=1e-7)
    assert result["difference_high"] + 0.5 == pytest.approx(0.722670990, abs=1e-7)
