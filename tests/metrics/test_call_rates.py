"""Calls from scores: predicted classes, no-calls, and the rates that follow."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from histoslam.evaluation.audit import audit_threshold_transfer
from histoslam.metrics.calls import (
    apply_thresholds,
    compute_balanced_accuracy,
    compute_rates,
    fit_call_thresholds,
    get_confusion_matrix,
    summarize_calls,
)

CLASSES = ("common", "frequent", "rare")
BAG_DEFAULTS = {"method": "default", "slide": "", "hospital": "H", "evaluation": "external"}
BAG_DEFAULTS |= {"no_call": False, "unfamiliar": False, "n_tiles": 20, "n_tumor_tiles": 20}


def simulate_scores(patient_count, seed, classes=CLASSES, prevalences=(0.6, 0.33, 0.07)):
    """Return simulated rows as `score` gives them, from a model that was trained with balanced classes."""
    rng = np.random.default_rng(seed)
    true_index = rng.choice(len(classes), patient_count, p=prevalences)
    signal = 2.3 * np.eye(len(classes))[true_index]
    scores = softmax(2.3 * (signal + rng.normal(size=signal.shape)), axis=1)
    common = BAG_DEFAULTS | {"patient": [f"P{index:04}" for index in range(patient_count)]}
    tables = [
        pd.DataFrame(common | {"class": name, "label": 1 * (true_index == index), "score": scores[:, index]})
        for index, name in enumerate(classes if len(classes) > 2 else classes[:1])
    ]
    return pd.concat(tables, ignore_index=True)


def fit_thresholds(scores):
    return fit_call_thresholds(scores, (0.8, 0.95)).assign(min_tumor_tiles=10, min_tumor_share=0.0)


def get_values_by_class(rows, column):
    return rows.pivot(index="patient", columns="class", values=column)


def make_called_rows(label, call, **columns):
    """Return rows as `apply_thresholds` gives them, with one patient each unless `columns` say otherwise."""
    table = {"patient": range(len(label)), "label": label, "call": call, "score": np.nan_to_num(call)}
    return pd.DataFrame(BAG_DEFAULTS | table | {"class": "MSI", "threshold": 0.5} | columns)


@pytest.fixture(scope="module")
def thresholds():
    return fit_thresholds(simulate_scores(200, seed=0))


@pytest.fixture(scope="module")
def multiclass_rows(thresholds):
    return apply_thresholds(simulate_scores(3000, seed=1), thresholds, CLASSES)


@pytest.fixture(scope="module")
def binary_rows():
    """Every fifth patient has too little tumor."""
    scores = simulate_scores(200, seed=2, classes=("MSI", "MSS"), prevalences=(0.3, 0.7))
    scores.loc[::5, "n_tumor_tiles"] = 3
    return apply_thresholds(scores, fit_thresholds(scores), ("MSI", "MSS"))


def test_multiclass_probabilities_sum_to_one(multiclass_rows):
    np.testing.assert_allclose(get_values_by_class(multiclass_rows, "probability").sum(axis=1), 1)


def test_multiclass_probabilities_match_prevalences(multiclass_rows):
    means = multiclass_rows.groupby("class")[["probability", "label"]].mean()
    np.testing.assert_allclose(means.probability, means.label, atol=0.025)


def test_call_is_one_exactly_for_the_most_probable_class(multiclass_rows):
    expected_classes = get_values_by_class(multiclass_rows, "probability").idxmax(axis=1)
    assert list(multiclass_rows.predicted_class) == list(multiclass_rows.patient.map(expected_classes))
    assert list(multiclass_rows.call) == list(multiclass_rows["class"] == multiclass_rows.predicted_class)


def test_accuracy_is_within_a_point_of_the_highest_score(multiclass_rows):
    true_class, by_call, by_score = (
        get_values_by_class(multiclass_rows, column).idxmax(axis=1) for column in ("label", "call", "score")
    )
    assert (by_call == true_class).mean() >= (by_score == true_class).mean() - 0.01


def test_predicted_class_is_never_ruled_out(thresholds):
    rows = apply_thresholds(simulate_scores(20, seed=3), thresholds.assign(rule_out_threshold=2.0), CLASSES)
    assert list(rows.ruled_out) == list(1 - rows.call)


def test_uncalibrated_model_predicts_the_highest_score(thresholds):
    rows = apply_thresholds(
        simulate_scores(20, seed=3), thresholds.assign(slope=np.nan, intercept=np.nan), CLASSES
    )
    np.testing.assert_allclose(rows.probability, rows.score, atol=1e-9)


def test_balanced_accuracy_matches_scikit_learn(multiclass_rows):
    true_rows = multiclass_rows[multiclass_rows.label == 1]
    expected = balanced_accuracy_score(true_rows["class"], true_rows.predicted_class)
    assert compute_balanced_accuracy(multiclass_rows) == pytest.approx(expected)


def test_confusion_matrix_matches_scikit_learn(thresholds):
    scores = simulate_scores(300, seed=4)
    rows = apply_thresholds(scores.assign(unfamiliar=scores.patient.str.endswith("7")), thresholds, CLASSES)
    metrics = pd.DataFrame(
        {"class": name.upper()} | summarize_calls(class_rows, 0.8)
        for name, class_rows in rows.groupby("class")
    )
    true_rows = rows[rows.label == 1]
    expected = confusion_matrix(true_rows["class"], true_rows.predicted_class, labels=[*CLASSES, ""])[:3]
    np.testing.assert_array_equal(get_confusion_matrix(metrics), expected)


def test_binary_predicted_class_follows_the_threshold(binary_rows):
    called = binary_rows[~binary_rows.no_call]
    assert list(called.predicted_class) == list(np.where(called.score >= called.threshold, "MSI", "MSS"))


def test_no_call_has_no_class_and_is_not_ruled_out(binary_rows):
    no_calls = binary_rows[::5]
    assert no_calls.call.isna().all()
    assert set(no_calls.predicted_class) == {""}
    assert set(no_calls.ruled_out) == {0}


def test_rates_count_no_calls_as_errors():
    rows = make_called_rows([1] * 5 + [0] * 5, [1, 1, 1, 0, np.nan, 0, 0, 1, np.nan, np.nan])
    expected = {"sensitivity": 3 / 5, "specificity": 2 / 5, "ppv": 3 / 4, "npv": 2 / 3, "accuracy": 5 / 10}
    assert {name: compute_rates(rows)[name] for name in expected} == pytest.approx(expected)


def test_binary_confusion_matrix_accounts_for_every_patient(binary_rows):
    metrics = pd.DataFrame([summarize_calls(binary_rows, 0.8)])
    expected = confusion_matrix(binary_rows.label, binary_rows.call.fillna(-1), labels=[1, 0, -1])[:2]
    np.testing.assert_array_equal(get_confusion_matrix(metrics), expected)


@pytest.mark.parametrize(
    ("columns", "expected_counts"),
    [
        ({}, (32, 40)),
        ({"evaluation": "cv"}, (16, 20)),
        ({"patient": np.arange(40) // 4}, (8, 10)),
    ],
    ids=["external", "cross-validated", "four slides per patient"],
)
def test_rate_interval_uses_the_effective_counts(columns, expected_counts):
    result = compute_rates(make_called_rows([1] * 40, [1] * 32 + [0] * 8, **columns))
    expected = binomtest(*expected_counts).proportion_ci()
    assert [result["sensitivity_low"], result["sensitivity_high"]] == pytest.approx(list(expected))


def test_rate_interval_without_errors_counts_patients():
    result = compute_rates(make_called_rows([1] * 40, [1] * 40, patient=np.arange(40) // 4))
    assert result["sensitivity_low"] == pytest.approx(binomtest(10, 10).proportion_ci().low)


@pytest.mark.parametrize("name", ["calibration_slope", "calibration_intercept"])
def test_cross_validation_doubles_the_calibration_variance(binary_rows, name):
    external, cross_validated = (
        summarize_calls(binary_rows.assign(evaluation=evaluation), 0.8) for evaluation in ("external", "cv")
    )
    expected = np.sqrt(2) * (external[f"{name}_high"] - external[name])
    assert cross_validated[f"{name}_high"] - cross_validated[name] == pytest.approx(expected)


@pytest.mark.parametrize(("evaluation", "expected_level"), [("external", "warning"), ("cv_hospital", "ok")])
def test_threshold_finding_allows_for_cross_validation(evaluation, expected_level):
    """Against 80%, 24 of 40 has p = 0.003, and 12 of 20 has p = 0.03."""
    rows = make_called_rows([1] * 40 + [0] * 40, [1] * 24 + [0] * 56, evaluation=evaluation, fold=1)
    assert audit_threshold_transfer(rows, 0.8, "Here").level == expected_level


def test_threshold_finding_attributes_a_shortfall_to_no_calls():
    rows = make_called_rows([1] * 40 + [0] * 40, [1] * 20 + [np.nan] * 20 + [0] * 40)
    text = audit_threshold_transfer(rows, 0.8, "Here").text
    assert "20 of 40 positives (50%" in text
    assert "the no-calls are the cause" in text


def test_multiclass_finding_claims_no_target_sensitivity(multiclass_rows):
    finding = audit_threshold_transfer(multiclass_rows[multiclass_rows["class"] == "rare"], 0.99, "Here")
    assert finding.level == "ok"
    assert "threshold" not in finding.text
