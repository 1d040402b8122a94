"""A study of simulated features with a class target, a numeric target and a survival target."""

import pandas as pd

from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, OUTCOME_TARGETS, write_study

OUTCOME_SETTINGS = """
[training]
final = "attention"
[evaluation]
bootstraps = 100
[review]
targets = "os"
repeats = 1
permutations = 8
random_features = 1
"""


def write_outcome_study(directory, *, training_count, external_count, has_hospitals=False):
    """Write the training cohort `a` and the external cohort `b`, with the given numbers of patients."""
    audit_columns = 'covariates = "AGE"\n' + ('hospital = "SITE"' if has_hospitals else "")
    training_cohort = write_feature_cohort(directory, "a", training_count) + audit_columns
    external_cohort = (
        write_feature_cohort(directory, "b", external_count, role="external", tool="trident") + audit_columns
    )
    write_study(directory, training_cohort, external_cohort, MSI_TARGET, OUTCOME_TARGETS, OUTCOME_SETTINGS)


def read_scores(directory, target, evaluation, method="default"):
    """Return the patient scores of one analysis, joined with the clinical tables."""
    scores = _read_analysis(directory / "results/patient_scores.csv", target, evaluation, method)
    clinical = pd.concat(pd.read_csv(directory / f"{cohort}_clinical.csv") for cohort in "ab")
    return scores.merge(clinical, left_on="patient", right_on="PATIENT")


def read_metrics(directory, target, evaluation, method="default"):
    """Return the row of metrics.csv for one analysis."""
    return _read_analysis(directory / "results/metrics.csv", target, evaluation, method).iloc[0]


def _read_analysis(path, target, evaluation, method):
    table = pd.read_csv(path)
    return table[(table.target == target) & (table.evaluation == evaluation) & (table.method == method)]
