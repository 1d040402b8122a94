"""Intervals and paired tests of the AUROC and the C-index, against textbook formulas."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from sklearn.metrics import roc_auc_score

import histoslam as hs
from histoslam.evaluation.tables import compute_macro_auroc, summarize_discrimination
from histoslam.metrics.concordance import Concordance
from histoslam.metrics.variance import get_comparison_groups
from support.interval_simulation import Scenario, simulate_scenario


def make_rows(row_count=400, signal=0.3, evaluation="external", seed=0):
    rng, index = np.random.default_rng(seed), np.arange(row_count)
    label = index % 2
    columns = {"patient": index, "slide": "", "label": label, "fold": index % 3, "hospital": index % 5}
    scores = {"score": rng.normal(signal * label), "other": rng.normal(signal * label)}
    return pd.DataFrame(columns | scores).assign(evaluation=evaluation)


def test_p_against_chance_is_mann_whitneys_for_fixed_scores():
    rows = make_rows(signal=0.2)
    expected = mannwhitneyu(rows.score[rows.label == 1], rows.score[rows.label == 0]).pvalue
    assert Concordance.from_rows(rows).p == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("evaluation", ["cv", "cv_hospital"])
def test_cross_validation_doubles_the_variance(evaluation):
    rows = make_rows().assign(fold=1)
    assert Concordance.from_rows(rows.assign(evaluation=evaluation)).z == pytest.approx(
        Concordance.from_rows(rows).z / np.sqrt(2)
    )


def test_paired_test_is_close_to_delongs_for_many_fixed_scores():
    rows = make_rows()
    expected = hs.delong_test(rows.label, rows.score, rows.other)
    assert hs.compare_scores(rows, "score", "other") == pytest.approx(expected, rel=0.01)


def test_rows_of_several_folds_count_as_cross_validated_without_an_evaluation():
    rows = make_rows().drop(columns="evaluation")
    fixed = hs.compare_scores(rows.drop(columns="fold"), "score", "other")
    assert hs.compare_scores(rows, "score", "other")["z"] == pytest.approx(fixed["z"] / np.sqrt(2))


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    rows = make_rows()
    assert Concordance.from_rows(pd.concat([rows] * 5)).interval == pytest.approx(
        Concordance.from_rows(rows).interval, abs=1e-3
    )


def test_copies_of_a_patients_slide_do_not_change_the_paired_test():
    rows = make_rows()
    expected = hs.compare_scores(rows, "score", "other")
    assert hs.compare_scores(pd.concat([rows] * 5), "score", "other") == pytest.approx(expected, rel=0.01)


def test_perfect_ranking_of_few_patients_has_a_wide_interval():
    low, high = Concordance.from_rows(make_rows(8, signal=100)).interval
    assert low < 0.85
    assert high == 1


@given(st.integers(6, 60), st.floats(-3, 3), st.sampled_from(["cv", "external"]), st.integers(0, 99))
def test_interval_excludes_chance_exactly_when_p_is_below_5_percent(row_count, signal, evaluation, seed):
    concordance = Concordance.from_rows(make_rows(row_count, signal, evaluation, seed))
    low, high = concordance.interval
    assert 0 <= low <= concordance.value <= high <= 1
    assert (concordance.p < 0.05) == (not low <= 0.5 <= high)


@pytest.mark.parametrize(
    ("kind", "label"),
    [("classes", [1, 1, 0, 0, 0]), ("number", [3, 1, 4, 1, 5]), ("survival", [1, 0, 1, 1, 0])],
)
def test_null_variance_is_the_variance_over_all_permutations(kind, label):
    rows = pd.DataFrame({"kind": kind, "label": label, "time": [1, 2, 2, 4, 5]})
    values = [Concordance.from_rows(rows, score).value for score in permutations(range(5))]
    assert Concordance.from_rows(rows, range(5)).null_variance == pytest.approx(np.var(values))


def test_macro_auroc_is_scikit_learns():
    rng, true_index = np.random.default_rng(0), np.arange(90) % 3
    scores = rng.dirichlet(np.ones(3), 90) + 0.3 * np.eye(3)[true_index]
    scores /= scores.sum(axis=1, keepdims=True)
    rows = pd.concat(
        pd.DataFrame(
            {
                "patient": range(90),
                "slide": "",
                "class": index,
                "label": true_index == index,
                "score": scores[:, index],
            }
        )
        for index in range(3)
    )
    assert compute_macro_auroc(rows).value == pytest.approx(
        roc_auc_score(true_index, scores, multi_class="ovr")
    )


def test_user_folds_grouped_by_hospital_are_compared_within_folds():
    rows = make_rows(signal=2, evaluation="cv")
    rows = rows.assign(fold=rows.hospital, score=rows.score + 10 * rows.hospital)
    expected = np.mean([roc_auc_score(fold.label, fold.score) for _, fold in rows.groupby("fold")])
    assert Concordance.from_rows(rows).value == pytest.approx(expected)


@pytest.mark.parametrize("hospital", [np.arange(400) % 5, "A", "UNKNOWN"], ids=["five", "one", "unknown"])
def test_folds_by_patient_are_pooled(hospital):
    assert get_comparison_groups(make_rows(evaluation="cv").assign(hospital=hospital)) is None


def test_p_at_unseen_hospitals_ignores_a_score_that_only_follows_the_hospital():
    rng, rows = np.random.default_rng(0), make_rows(signal=0, evaluation="cv_hospital")
    rows = rows.assign(hospital=rows.index % 4, fold=rows.index % 2)
    is_second = rows.hospital >= 2
    rows["label"] = (rng.random(len(rows)) < np.where(is_second, 0.8, 0.2)).astype(int)
    result = summarize_discrimination(rows.assign(score=rows.score + 3 * is_second))
    assert result["auroc_low"] > 0.6
    assert result["p"] > 0.05


def test_intervals_on_noise_cover_chance():
    """One small case of the simulation in e2e/. With the scores taken as fixed, about 67% cover."""
    intervals, _ = simulate_scenario(Scenario("two classes", "patient", 0, positive_share=4 / 150), 50)
    assert intervals.coverage["ranking"] >= 0.9


@given(st.lists(st.tuples(*[st.integers(0, high) for high in (9, 1, 4, 1)]), min_size=2, max_size=40))
def test_c_index_equals_a_count_over_all_pairs(patients):
    rows = pd.DataFrame([(0, 1, 0, 0), (1, 0, 0, 0), *patients], columns=["time", "label", "score", "group"])
    agreements = [
        (np.sign(first.score - second.score) + 1) / 2
        for first, second in permutations(rows.itertuples(), 2)
        if first.group == second.group and first.label and (first.time, 0) < (second.time, 1 - second.label)
    ]
    concordance = Concordance.from_rows(rows.assign(kind="survival"), group=rows.group)
    assert concordance.value == pytest.approx(np.mean(agreements))
