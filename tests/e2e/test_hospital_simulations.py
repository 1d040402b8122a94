"""Monte Carlo error rates of the hospital statistics. The quick tier runs one seeded case of each."""

import numpy as np
import pytest

from support.hospital_simulations import (
    CONFOUNDED_PREVALENCES,
    EQUAL_PREVALENCES,
    TRUE_WITHIN_HOSPITAL_AUROC,
    has_shortcut_warning,
    simulate_within_hospital_interval,
)
from support.studies import write_study


@pytest.fixture(scope="module")
def study(tmp_path_factory, training_config):
    return write_study(tmp_path_factory.mktemp("study"), "[cohorts.a]\nsimulated = {}", training_config)


def test_shortcut_is_detected_in_at_least_19_of_20_confounded_cohorts(study):
    assert sum(has_shortcut_warning(study, CONFOUNDED_PREVALENCES, 0, seed) for seed in range(20)) >= 19


@pytest.mark.parametrize("signal", [0, 1.5])
def test_shortcut_is_reported_in_at_most_2_of_20_unconfounded_cohorts(study, signal):
    assert sum(has_shortcut_warning(study, EQUAL_PREVALENCES, signal, seed) for seed in range(20)) <= 2


def test_within_hospital_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    intervals = [simulate_within_hospital_interval(rng) for _ in range(400)]
    coverage = np.mean([low <= TRUE_WITHIN_HOSPITAL_AUROC <= high for low, high in intervals])
    assert 0.91 < coverage < 0.98
