"""Numeric and survival targets, attention as the final model, and `histoslam compare`, on features.

The study is small: e2e/test_outcome_study.py tests how well its models perform on more patients.
"""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import CensoredData, logrank, somersd, spearmanr

import histoslam as hs
from histoslam.predict import predict
from support.executors import execute_library_calls, run_goal
from support.outcome_studies import read_metrics, read_scores, write_outcome_study
from support.predictions import run_command
from support.studies import replace_text


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcomes") / "first"
    directory.mkdir()
    write_outcome_study(directory, training_count=30, external_count=24)
    run_goal(directory, "external", "msi", "score", "os", executor=execute_library_calls)
    return directory


@pytest.mark.parametrize("evaluation", ["cv", "external"])
def test_rank_statistics_of_a_numeric_target_match_scipy(study_directory, evaluation):
    scores = read_scores(study_directory, "score", evaluation)
    metrics = read_metrics(study_directory, "score", evaluation)
    assert metrics.spearman == pytest.approx(spearmanr(scores.score, scores.SCORE).statistic)
    assert metrics.c_index == pytest.approx((1 + somersd(scores.SCORE, scores.score).statistic) / 2)


@pytest.fixture
def survival_scores(study_directory):
    scores = read_scores(study_directory, "os", "external")
    return scores.assign(has_event=scores.STATUS == "dead")


@pytest.fixture
def survival_metrics(study_directory):
    return read_metrics(study_directory, "os", "external")


def test_survival_c_index_is_the_fraction_of_concordant_pairs(survival_scores, survival_metrics):
    patients = list(survival_scores.itertuples())
    is_concordant = [
        case.score > other.score
        for case in patients
        if case.has_event
        for other in patients
        if case.MONTHS < other.MONTHS or (case.MONTHS == other.MONTHS and not other.has_event)
    ]
    assert survival_metrics.c_index == pytest.approx(np.mean(is_concordant))


def test_risk_groups_are_split_at_the_training_median(study_directory, survival_scores):
    training_median = read_scores(study_directory, "os", "cv").score.median()
    assert survival_scores.call.tolist() == (survival_scores.score >= training_median).tolist()


def test_logrank_p_value_matches_scipy(survival_scores, survival_metrics):
    groups = [
        CensoredData.right_censored(rows.MONTHS, ~rows.has_event)
        for _, rows in survival_scores.groupby("call")
    ]
    assert survival_metrics.logrank_p == pytest.approx(logrank(*groups).pvalue, rel=1e-4)


def fit_hazard_ratio(scores, covariates):
    """Return the hazard ratio of the first column of `covariates`, by Efron's partial likelihood."""
    times, has_event = scores.MONTHS.to_numpy(), scores.has_event.to_numpy()

    def compute_loss(coefficients):
        risks, loss = np.exp(covariates @ coefficients), 0
        for event_time in np.unique(times[has_event]):
            tied_risks = risks[has_event & (times == event_time)]
            tie_fractions = np.arange(len(tied_risks)) / len(tied_risks)
            denominators = risks[times >= event_time].sum() - tied_risks.sum() * tie_fractions
            loss += np.log(denominators).sum() - np.log(tied_risks).sum()
        return loss

    return np.exp(minimize(compute_loss, np.zeros(covariates.shape[1])).x[0])


def test_hazard_ratio_maximizes_the_partial_likelihood(survival_scores, survival_metrics):
    expected = fit_hazard_ratio(survival_scores, np.c_[survival_scores.call])
    assert survival_metrics.hazard_ratio == pytest.approx(expected, rel=1e-3)


def test_adjusted_hazard_ratio_includes_the_covariates(survival_scores, survival_metrics):
    expected = fit_hazard_ratio(survival_scores, np.c_[survival_scores.call, survival_scores.AGE / 50])
    assert survival_metrics.adjusted_hazard_ratio == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("target", "method", "has_call"),
    [("score", "default", False), ("os", "default", True), ("msi", "attention", True)],
)
def test_predict_reproduces_the_studys_score(study_directory, tmp_path, target, method, has_call):
    expected = read_scores(study_directory, target, "external", method).set_index("patient")
    model = study_directory / f"results/{target}/model"
    row = predict(model, study_directory / "b/b004.tumor.h5", tmp_path / "out").iloc[0]
    assert row.score == pytest.approx(expected.score["b004"], abs=1e-5)
    assert pd.notna(row.call) == has_call
    assert (tmp_path / "out/b004.tumor.map.png").exists()


def test_evaluate_reproduces_the_survival_scores(study_directory, survival_scores, tmp_path):
    tables = hs.evaluate(study_directory / "results/os/model", study_directory, tmp_path / "out")
    assert tables["patient_scores"].score.tolist() == pytest.approx(survival_scores.score.tolist())


def copy_without_results(study_directory, destination):
    return shutil.copytree(study_directory, destination, ignore=shutil.ignore_patterns("results", "figures"))


def test_compare_refuses_a_study_without_results(study_directory, tmp_path):
    untrained = copy_without_results(study_directory, tmp_path / "untrained")
    assert "no results" in run_command("compare", study_directory, untrained, expected_status=1)


def test_compare_runs_a_paired_test_on_the_shared_patients(study_directory):
    second = copy_without_results(study_directory, study_directory.with_name("second"))
    changed_header = '[tiling]\nmax_tiles = 2\n[cohorts.a]\nexclude = { a000 = "lost" }'
    replace_text(second / "study.toml", "[cohorts.a]", changed_header)
    replace_text(second / "study.toml", 'final = "attention"', "")
    run_goal(second, "train", "msi", executor=execute_library_calls)
    run_command("compare", study_directory, second)

    baseline_scores = read_scores(study_directory, "msi", "cv", "attention")
    paired = read_scores(second, "msi", "cv").merge(
        baseline_scores, on=["patient", "label"], suffixes=("", "_baseline")
    )
    expected = hs.delong_test(paired.label, paired.score, paired.score_baseline)
    comparison = pd.read_csv(study_directory / "results/comparison/comparison.csv")
    row = comparison.query("evaluation == 'cv'").iloc[0]
    assert row.study == "second"
    assert row.baseline == "first"
    assert row.n == 29
    assert row.difference == pytest.approx(expected["difference"])
    assert row.z == pytest.approx(expected["z"] / np.sqrt(2), rel=0.05)  # the variance is doubled
    assert (study_directory / "figures/comparison.pdf").exists()
