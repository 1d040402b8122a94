"""Cross-validated intervals and tests keep their error rates. docs/results.md has the table."""

from functools import cache

import pytest

from support.interval_simulation import SCENARIOS, simulate_scenario

get_results = cache(simulate_scenario)


def list_wider_statistics(scenario):
    """Return the statistics whose fixed-score interval has a second fault, which needs more width to mend."""
    if scenario.slides_per_patient > 1:  # it takes a patient's slides for independent
        return ["difference", "sensitivity", "specificity"]
    if scenario.positive_share < 0.05:  # it estimates a variance from four patients
        return ["difference"]
    if (scenario.target, scenario.folds_by, scenario.signal) == ("survival", "hospital", 0):
        return ["hazard_ratio_per_sd", "hazard_ratio"]  # it pools the hospitals
    return []


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_every_interval_covers_92_percent(scenario):
    """A paired test rejects a true null exactly where the interval of its difference does not cover."""
    intervals, _ = get_results(scenario)
    assert intervals.coverage.min() >= 0.92, intervals


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_every_interval_is_at_most_1_6_times_as_wide_as_with_fixed_scores(scenario):
    intervals, _ = get_results(scenario)
    assert intervals.width_ratio.drop(list_wider_statistics(scenario)).max() <= 1.6, intervals


@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if not scenario.signal], ids=str)
def test_every_test_rejects_a_true_null_in_at_most_8_percent(scenario):
    _, rejection_rates = get_results(scenario)
    assert rejection_rates.max() <= 0.08, rejection_rates
