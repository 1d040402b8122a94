"""Hazard ratios and the log-rank test, on simulated survival times with a known hazard."""

import numpy as np
import pandas as pd
import pytest

from histoslam.metrics.survival import compute_correlations, compute_hazard_ratios, compute_logrank_p


def make_rows(log_hazard_ratio, hospital_effect=0, row_count=240, evaluation="external"):
    """Each of three hospitals is a fold, and shifts the score and the log hazard by `hospital_effect`."""
    rng, hospital = np.random.default_rng(0), np.arange(row_count) % 3
    risk = rng.normal(size=row_count)
    time = rng.exponential(np.exp(-log_hazard_ratio * risk - hospital_effect * hospital))
    score = 7 * (risk + hospital_effect * hospital)
    columns = {"time": np.ceil(50 * time.clip(max=2)), "label": (time < 2).astype(int), "score": score}
    rows = pd.DataFrame(columns | {"hospital": hospital, "fold": hospital, "evaluation": evaluation})
    return rows.assign(call=(score >= np.median(score)).astype(int))


def test_hazard_ratio_per_sd_recovers_the_simulated_one():
    result = compute_hazard_ratios(make_rows(np.log(2), row_count=2000))
    assert result["hazard_ratio_per_sd"] == pytest.approx(2, rel=0.1)


def test_adjustment_removes_a_covariates_effect():
    rows = make_rows(0, hospital_effect=1, row_count=2000)
    result = compute_hazard_ratios(rows, pd.DataFrame({"stage": rows.hospital}))
    assert compute_hazard_ratios(rows)["hazard_ratio_per_sd"] > 1.3
    assert result["adjusted_hazard_ratio_per_sd"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("evaluation", ["cv_hospital", "cv"])
def test_hospital_folds_are_not_pooled(evaluation):
    rows = make_rows(0, hospital_effect=1, evaluation=evaluation)
    result = compute_hazard_ratios(rows)
    assert compute_logrank_p(rows.assign(evaluation="external")) < 0.001
    assert min(result["hazard_ratio_per_sd_p"], result["hazard_ratio_p"], compute_logrank_p(rows)) > 0.05


def test_cross_validation_doubles_the_variance_of_the_log_hazard_ratio():
    rows = make_rows(0.3).assign(hospital="A")
    fixed, adjusted = (compute_hazard_ratios(rows.assign(evaluation=name)) for name in ("external", "cv"))
    widths = [
        np.log(result["hazard_ratio_high"] / result["hazard_ratio_low"]) for result in (fixed, adjusted)
    ]
    assert widths[1] == pytest.approx(np.sqrt(2) * widths[0])


def test_cross_validated_correlation_has_fishers_interval_for_half_the_patients():
    rows = make_rows(0, evaluation="cv").assign(hospital="A", label=lambda table: table.time)
    expected = np.tanh(np.arctanh(rows.score.corr(rows.label)) + 1.959964 * np.sqrt(2 / 237))
    assert compute_correlations(rows)["pearson_high"] == pytest.approx(expected)


@pytest.mark.parametrize("change", [{"score": 1.0, "call": 1}, {"label": 0}], ids=["constant", "no events"])
def test_hazard_ratios_are_missing_where_they_have_no_estimate(change):
    assert np.isnan(list(compute_hazard_ratios(make_rows(0.5).assign(**change)).values())).all()
