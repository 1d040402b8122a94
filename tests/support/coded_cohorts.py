"""Simulated feature cohorts with numeric class codes, and models of them for `predict` and `evaluate`."""

import pandas as pd

import histoslam as hs
from support.feature_cohorts import write_feature_cohort
from support.predictions import FEW_BOOTSTRAPS
from support.studies import write_study

CODED_TARGET = '[targets.coded]\ncolumn = "CODE"\npositive = "1"\nnegative = "0"\n'
GRADE_TARGET = '[targets.grade]\ncolumn = "GRADE"\nclasses = { 0 = ["0"], 1 = ["1"], 2 = ["2"] }\n'
NUMBER_TARGET = '[targets.score]\nkind = "number"\ncolumn = "SCORE"\n'
RUN_SETTINGS = FEW_BOOTSTRAPS + "[run]\nworkers = 1\n"


def write_coded_cohort(directory, name, patient_count):
    """Write a cohort whose table also has CODE (0, 1) and GRADE (0 to 2), and return its section."""
    section = write_feature_cohort(directory, name, patient_count, normal_every=0)
    update_clinical_table(
        directory,
        name,
        CODE=lambda table: pd.qcut(table.SCORE, 2, labels=False),
        GRADE=lambda table: pd.qcut(table.SCORE, 3, labels=False),
    )
    return section


def update_clinical_table(directory, name, **columns):
    """Assign `columns` in the clinical table of the cohort `name`, and return the table."""
    path = directory / f"{name}_clinical.csv"
    table = pd.read_csv(path).assign(**columns)
    table.to_csv(path, index=False)
    return table


def train_feature_models(directory):
    """Train the main method of `coded`, `grade` and `score`, and return each target's model directory."""
    cohort = write_coded_cohort(directory, "a", 18)
    study = write_study(directory, cohort, CODED_TARGET, GRADE_TARGET, NUMBER_TARGET, RUN_SETTINGS)
    study.preprocess()
    for target in study.settings.targets:
        bags = study.bags(target)
        stage = study.stage("train", target)
        methods = {"default": hs.standard_methods(bags)["default"]}
        scores = hs.cross_validate(methods, bags)
        hs.save_models(stage, methods, bags, scores.thresholds)
        if target == "coded":  # `compare` reads its scores
            hs.add_results(stage, scores)
            hs.add_audit(stage, scores)
            stage.save()
    return {target: study.paths.get_model_directory(target) for target in study.settings.targets}
